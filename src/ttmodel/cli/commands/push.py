"""`tt-model push`."""

from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.keys import read_signing_key
from ttmodel.cli.options import Json, Sign, create_argument, create_option
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.manifest.reference import Reference
lazy from ttmodel.publishing.options import AttachmentOptions, PushOptions, ReleaseOptions
lazy from ttmodel.publishing.payload import PushResult


def run_push(
    source: Annotated[
        str | None,
        create_argument(
            "DIR", "A staged directory, or an installed package to mirror. Default: what ./tt-model.yaml staged."
        ),
    ] = None,
    repo: Annotated[
        str | None, create_option("--repo REPO", "ORG/NAME or oci://HOST/REPO:TAG. Default: the recipe's `repo`.")
    ] = None,
    tag: Annotated[str | None, create_option("--tag TAG", "Name this release, for example 1.1.0.")] = None,
    message: Annotated[str | None, create_option("--message -m NOTES", "The release's notes, in Markdown.")] = None,
    force: Annotated[bool, create_option("--force", "Move the tag if it already names other content.")] = False,
    sign: Sign = None,
    with_cache: Annotated[bool, create_option("--with-cache", "Attach this machine's warm compile caches.")] = False,
    with_weights: Annotated[
        bool,
        create_option(
            "--with-weights", "Put the weights into the registry too, and converted tensors into the caches."
        ),
    ] = False,
    private: Annotated[bool, create_option("--private", "Make the repository private, as new ones are.")] = False,
    public: Annotated[bool, create_option("--public", "Make the repository public.")] = False,
    publish: Annotated[bool, create_option("--publish", "Make it public, and list it in the catalog.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a package to the Hub or a registry.

    Only changed files are sent. Other users see the old version until the upload is complete.
    """
    if private and public:
        raise UsageError("--private and --public cannot be used together", "Remove one of them.")
    options = PushOptions(
        repo=repo,
        private=private if private or public else None,
        publish=publish,
        release=ReleaseOptions(tag, message, force),
        attachments=AttachmentOptions(read_signing_key(sign), with_cache, with_weights),
    )
    with open_client() as client:
        result = client.services.package_pusher.push(client.parse_target(source), options)
    if as_json:
        output.print_json(result)
    else:
        _print_result(result)


def _print_result(result: PushResult) -> None:
    name = result.target
    if result.tag and not Reference(result.target).is_registry:
        name += f"@{result.tag}"
    summary = f"Pushed {name} at {shorten_digest(result.revision)}"
    if result.listed:
        summary += " (listed in the catalog)"
    elif result.private is not None:
        summary += " (private)" if result.private else " (public)"
    output.print_lines(summary, f"Serve it anywhere: tt-model serve {name}")
