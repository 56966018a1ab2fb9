"""`--all-profiles`: runs `bench` or `qualify` once for every profile, and prints each result when it is ready."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from ttmodel.cli.options import create_option
from ttmodel.cli.session import open_client
lazy from ttmodel.evaluation.profiles import run_for_profiles

AllProfiles = Annotated[bool, create_option("--all-profiles", "Do this for each profile that fits this host, in turn.")]


def run_all_profiles(target: str | None, run_profile: Callable[[str | None, str], None]) -> None:
    """Call `run_profile` with the target and each runnable profile. No display is open then, so it may print."""
    with open_client() as client:
        selected_target, profiles = client.services.profile_selector.select_profiles(client.parse_target(target))
    target_text = selected_target.text if selected_target else None
    run_for_profiles(profiles, partial(run_profile, target_text), _report_progress)


def _report_progress(text: str) -> None:
    with open_client() as client:
        client.services.reporter.info(text)
