import socket

import pytest

from ttmodel.builder.addresses import get_public_remote_url, strip_credentials


@pytest.mark.parametrize(
    ("address", "expected_url"),
    [
        ("https://me:p@ss@example.org/acme/a.git?token=1", "https://example.org/acme/a.git"),
        ("https://example.org:8443/a", "https://example.org:8443/a"),
        ("git@example.org:acme/a.git", "https://example.org/acme/a.git"),
        ("ssh://me@example.org:2222/acme/a", "https://example.org/acme/a"),
        ("git@example.org:/home/me/a", None),
        ("me@example.org:~/a", None),
        ("work:acme/a.git", None),
        ("https://git.corp/a", None),
        ("http://192.0.2.1/a", None),
        (f"https://{socket.gethostname()}.example.org/a", None),
        ("/home/me/a.b:c", None),
        ("../a", None),
        ("file:///home/me/a", None),
        (None, None),
    ],
)
def test_a_remote_is_published_only_if_it_can_be_public(address, expected_url):
    assert get_public_remote_url(address) == expected_url


def test_only_credentials_are_stripped_from_requirements():
    text = "--index-url https://me:pw@a.test/simple\nb @ git+https://tok@a.test/b@v1#subdirectory=c\nd==1  # why?\n"
    expected = "--index-url https://a.test/simple\nb @ git+https://a.test/b@v1#subdirectory=c\nd==1  # why?\n"
    assert strip_credentials(text) == expected
    assert strip_credentials("b @ git+ssh://git@a.test/b@v1") == "b @ git+ssh://git@a.test/b@v1"
