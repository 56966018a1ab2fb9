"""`tt-model bench`."""

import re
from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.all_profiles import AllProfiles, run_all_profiles
from ttmodel.cli.options import Json, MeasuredTarget, Name, Profile, RequestTimeout, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import print_identities
from ttmodel.errors import UsageError
from ttmodel.evaluation.defaults import BENCH_TIMEOUT_SECONDS
lazy from ttmodel.cards import result_tables
lazy from ttmodel.evaluation.measurement import results
lazy from ttmodel.evaluation.options import BenchOptions, create_range_error
lazy from ttmodel.evaluation.profiles import check_all_profiles_options, check_baseline_directory, get_profile_directory
lazy from ttmodel.evaluation.reports import BenchResult


def run_bench(
    target: MeasuredTarget = None,
    profile: Profile = None,
    all_profiles: AllProfiles = False,
    name: Name = None,
    base_url: Annotated[
        str | None, create_option("--base-url URL", "Measure this server instead of a package.")
    ] = None,
    model: Annotated[
        str | None, create_option("--model ID", "The model to request. Default: the one that the server reports.")
    ] = None,
    isl: Annotated[
        list[str] | None,
        create_option("--isl 128,1024", "Prompt lengths in tokens. Default: 128 up to the context length."),
    ] = None,
    osl: Annotated[
        list[str] | None,
        create_option("--osl 128,256", "Output lengths. Default: 256, or 128 for prompts of up to 128 tokens."),
    ] = None,
    users: Annotated[
        list[str] | None, create_option("--users 1,8", "Concurrent requests. Default: 1,2,4,8,16,32.")
    ] = None,
    requests: Annotated[
        int | None,
        create_option("--requests N", "Requests in each row. Default: 4, 2 or 1 per user.", min=1, max=1_000_000),
    ] = None,
    repeat: Annotated[int, create_option("--repeat N", "Run each row N times, and take the medians.", min=1)] = 1,
    compare: Annotated[
        Path | None,
        create_option("--compare FILE", "List changes of 5% or more from this result. Fail if any is worse."),
    ] = None,
    out: Annotated[
        Path | None, create_option("--out DIR", "Also write JSON, CSV, Markdown and a chart to DIR.")
    ] = None,
    timeout: RequestTimeout = BENCH_TIMEOUT_SECONDS,
    as_json: Json = False,
    as_csv: Annotated[bool, create_option("--csv", "Print the rows as CSV.")] = False,
    as_markdown: Annotated[bool, create_option("--markdown", "Print the result as Markdown.")] = False,
) -> None:
    """Measure latency and throughput for several prompt lengths, output lengths and numbers of users.

    A package whose examples include no chat request is loaded with those examples.
    If no server is running, one is started and then stopped. A staged package keeps the result.
    """
    if as_json + as_csv + as_markdown > 1:
        raise UsageError("Only one of --json, --csv and --markdown can be used", "Use --out DIR to get all three.")
    input_lengths = _parse_numbers("--isl", isl)
    output_lengths = _parse_numbers("--osl", osl)
    user_counts = _parse_numbers("--users", users)
    printer = _ResultPrinter(as_json=as_json, as_csv=as_csv, as_markdown=as_markdown, all_profiles=all_profiles)

    def run_sweep(target: str | None, profile: str | None, baseline_path: Path | None, directory: Path | None) -> None:
        new_results: list[BenchResult] = []
        try:
            with open_client() as client:
                result = client.bench(
                    target,
                    profile=profile,
                    name=name,
                    base_url=base_url,
                    model=model,
                    isl=input_lengths,
                    osl=output_lengths,
                    users=user_counts,
                    requests=requests,
                    repeat=repeat,
                    compare=baseline_path,
                    out=directory,
                    timeout=timeout,
                    on_result=new_results.append,
                )
        finally:
            # The finished rows are printed even if the sweep has ended early.
            for new_result in new_results:
                printer.add_result(new_result)
        result.raise_for_failure()

    def run_profile(target: str | None, profile: str) -> None:
        run_sweep(target, profile, get_profile_directory(compare, profile), get_profile_directory(out, profile))

    try:
        if all_profiles:
            BenchOptions(isl=input_lengths, osl=output_lengths, users=user_counts, requests=requests).check()
            check_all_profiles_options(profile=profile, base_url=base_url)
            check_baseline_directory(compare)
            run_all_profiles(target, run_profile)
        else:
            run_sweep(target, profile, compare, out)
    finally:
        printer.finish()


class _ResultPrinter:
    """Prints tables and Markdown after each sweep, and JSON and CSV, which are one document, at the end."""

    def __init__(self, *, as_json: bool, as_csv: bool, as_markdown: bool, all_profiles: bool) -> None:
        self._as_json = as_json
        self._as_csv = as_csv
        self._as_markdown = as_markdown
        self._all_profiles = all_profiles
        self._documents: list[results.Result] = []

    def add_result(self, result: BenchResult) -> None:
        document = result.to_json()
        self._documents.append(document)
        if self._as_json or self._as_csv:
            return
        if len(self._documents) > 1:
            output.print_lines("")
        if self._as_markdown:
            print(results.render_markdown(document), end="")
        else:
            _print_tables(document)

    def finish(self) -> None:
        if not self._documents:
            return
        if self._as_json:
            print(results.render_json(self._documents if self._all_profiles else self._documents[0]), end="")
        elif self._as_csv:
            print(results.render_csv(*self._documents, with_profile=self._all_profiles), end="")


def _parse_numbers(flag: str, values: list[str] | None) -> list[int]:
    """Return the numbers in the comma-separated `values` of `flag`, which may be repeated."""
    numbers = []
    for value in values or ():
        for item in map(str.strip, value.split(",")):
            if not re.fullmatch("[1-9][0-9]{0,8}", item):
                raise create_range_error(flag, item)
            numbers.append(int(item))
    return numbers


def _print_tables(document: results.Result) -> None:
    print_identities(result_tables.build_identity_table(document))
    key_count = len(result_tables.get_shape_keys(document["rows"]))
    for table in result_tables.build_sweep_tables(document["rows"]):
        output.print_lines("")
        output.print_table(table, keys=key_count)
    remarks = list(result_tables.iter_remarks(document))
    if remarks:
        output.print_text("", *remarks)
    comparison = document["comparison"]
    if comparison:
        output.print_text("", result_tables.format_changes_caption(comparison))
        if comparison["changes"]:
            output.print_table(result_tables.build_changes_table(comparison), keys=key_count + 1)
