"""An image's HEALTHCHECK probes the image's default port, so it runs only if the server has that port."""

import pytest
import yaml
from support.manifests import make_http_server_edit


@pytest.mark.smoke
def test_the_health_check_is_disabled_on_an_assigned_port(cli):
    cli.publish()
    cli.run("serve", cli.id)
    assert cli.get_container().attrs["Config"]["Healthcheck"] == {"Test": ["NONE"]}
    assert "--no-healthcheck" in cli.run("serve", "--print").out
    assert yaml.safe_load(cli.run("export", "compose").out)["services"]["server"]["healthcheck"] == {"disable": True}


def test_the_health_check_stays_on_a_fixed_port(cli):
    cli.publish(kind="http-server", edit=make_http_server_edit(port=8080))
    assert "--no-healthcheck" not in cli.run("serve", cli.id, "--print").out
