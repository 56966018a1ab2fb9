"""`tt-model qualify`."""

from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.all_profiles import AllProfiles, run_all_profiles
from ttmodel.cli.options import Json, MeasuredTarget, Name, Profile, RequestTimeout, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import print_identities
from ttmodel.evaluation.defaults import QUALIFY_TIMEOUT_SECONDS
lazy from ttmodel.cards import result_tables
lazy from ttmodel.evaluation.profiles import check_all_profiles_options, get_profile_directory
lazy from ttmodel.evaluation.reports import QualifyResult


def run_qualify(
    target: MeasuredTarget = None,
    profile: Profile = None,
    all_profiles: AllProfiles = False,
    name: Name = None,
    out: Annotated[
        Path | None,
        create_option("--out DIR", "The evidence directory. Default: in the staged package or the current directory."),
    ] = None,
    scores: Annotated[
        Path | None, create_option("--scores FILE", "Add scores from an lm-evaluation-harness file.")
    ] = None,
    max_tokens: Annotated[
        int | None, create_option("--max-tokens N", "Tokens per answer. Default: 256, or 4096 with reasoning.", min=1)
    ] = None,
    timeout: RequestTimeout = QUALIFY_TIMEOUT_SECONDS,
    as_json: Json = False,
) -> None:
    """Check that a package answers correctly, and write the evidence. Fail unless every check passes.

    A package whose examples include no chat request is checked with those examples.
    If no server is running, one is started and then stopped. A staged package keeps the result.
    """
    results: list[QualifyResult] = []

    def run_checks(target: str | None, profile: str | None, directory: Path | None) -> None:
        previous_count = len(results)
        try:
            with open_client() as client:
                result = client.qualify(
                    target,
                    profile=profile,
                    name=name,
                    out=directory,
                    scores=scores,
                    max_tokens=max_tokens,
                    timeout=timeout,
                    on_result=results.append,
                )
        finally:
            # The report is printed even if the checks were interrupted.
            if len(results) > previous_count and not as_json:
                _print_report(results[-1], is_first=previous_count == 0)
        result.raise_for_failure()
        if not as_json:
            output.print_text("", f"{result.package.id} is qualified with the profile {result.package.profile}.")

    def run_profile(target: str | None, profile: str) -> None:
        run_checks(target, profile, get_profile_directory(out, profile))

    try:
        if all_profiles:
            check_all_profiles_options(profile=profile, scores=scores)
            run_all_profiles(target, run_profile)
        else:
            run_checks(target, profile, out)
    finally:
        if as_json and results:
            reports = [result.to_json() for result in results]
            output.print_json(reports if all_profiles else reports[0])


def _print_report(result: QualifyResult, *, is_first: bool) -> None:
    report = result.to_json()
    if not is_first:
        output.print_lines("")
    print_identities([*result_tables.build_identity_table(report), ("Evidence", str(result.evidence_directory))])
    output.print_lines("")
    output.print_table(result_tables.build_checks_table(report["checks"]))
    omitted_checks = list(result_tables.describe_not_required_checks(report))
    if omitted_checks:
        output.print_text("", *omitted_checks)
    scores = report["scores"]
    if scores:
        output.print_text("", result_tables.format_scores_caption(scores))
        output.print_table(result_tables.build_scores_table(scores["tasks"]), keys=2)
