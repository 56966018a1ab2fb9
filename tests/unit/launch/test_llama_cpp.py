import shlex

import pytest
from support.factories import COMMIT, build_workload, make_document, parse_document

from ttmodel.errors import Error
from ttmodel.launch.startup_log import StartupLogParser
from ttmodel.manifest.gguf import GgufFiles, select_gguf_files
from ttmodel.manifest.kinds import KINDS

SNAPSHOT = f"/hf/hub/models--lab--Tiny/snapshots/{COMMIT}"
PARTS = ["Q8/a-00001-of-00002.gguf", "Q8/a-00002-of-00002.gguf"]


def make_llama_document(*files, runtime=None, **serve):
    document = make_document("llama-cpp", **serve)
    document["weights"]["allow_patterns"] = list(files)
    document["container"]["runtime"] = runtime or {}
    return document


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["README.md", "a.GGUF"], GgufFiles("a.GGUF")),
        (["a-Q8_0.gguf", "eagle3-a-Q8_0.gguf"], GgufFiles("a-Q8_0.gguf")),
        (PARTS[::-1], GgufFiles(PARTS[0])),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "z.gguf"], GgufFiles("z.gguf", "mmproj-F16.gguf")),
    ],
)
def test_only_model_file_is_selected(paths, expected):
    assert select_gguf_files("lab/Tiny", paths) == expected


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["mmproj-F16.gguf", "model.safetensors"], "takes none"),
        (["b.gguf", *PARTS], "takes 2 from lab/Tiny: Q8/a-00001-of-00002.gguf, b.gguf"),
        (PARTS[1:], f"does not take {PARTS[0]}"),
    ],
)
def test_missing_ambiguous_or_incomplete_model_is_rejected(paths, cause):
    with pytest.raises(Error, match=cause):
        select_gguf_files("lab/Tiny", paths)


def test_command_lists_the_files_and_allocates_full_context_per_request():
    document = make_llama_document("a[[]1].gguf", "mmproj.gguf", max_model_len=1000, max_num_seqs=4, args=["--jinja"])
    assert list(build_workload(document, args=("-t", "2")).get_server_command(9)) == shlex.split(
        f"llama-server -m {SNAPSHOT}/a[1].gguf --mmproj {SNAPSHOT}/mmproj.gguf --alias lab/Tiny "
        "--ctx-size 4000 --parallel 4 --jinja --host 0.0.0.0 --port 9 -t 2"
    )


def test_manifest_may_set_the_program_and_model():
    workload = build_workload(
        make_llama_document("a.gguf", runtime={"program": "convert", "model": "/cache/b.gguf"}, max_model_len=-1)
    )
    assert workload.get_server_command(9)[:6] == ("convert", "-m", "/cache/b.gguf", "--alias", "lab/Tiny", "--host")
    assert workload.env["TT_MODEL_WEIGHTS_DIR"] == SNAPSHOT


@pytest.mark.parametrize("program", [7, "", "--help", '["sh"]', "a\0b"])
def test_invalid_program_is_rejected(program):
    with pytest.raises(Error, match=r"container\.runtime\.program: must be a name or a path"):
        parse_document(make_llama_document(runtime={"program": program}))


def test_the_users_key_replaces_the_authors():
    workload = build_workload(
        make_llama_document("a.gguf", args=["--api-key", "public"]), secrets={"VLLM_API_KEY": "user-key"}
    )
    assert workload.secrets == {"LLAMA_API_KEY": "user-key"}
    assert "public" not in workload.get_server_command(9)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("llama_model_load: error loading model: unknown model architecture: 'acme'", "does not know the model"),
        ("llama_model_load: error loading model: tensor 'a' data is not within the file bounds", "could not load"),
        ("ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 9", "out of memory"),
    ],
)
def test_a_failed_load_is_fatal_and_explained(line, cause):
    parser = StartupLogParser(KINDS["llama-cpp"].phases, KINDS["llama-cpp"].ready_line)
    for log_line in ("main: HTTP server is listening", "main: loading model", line):
        parser.feed(log_line)
    assert (parser.phase.key, parser.is_ready, parser.is_fatal) == ("load", False, False)
    parser.feed("main: exiting due to model loading error")
    assert parser.is_fatal
    assert cause in parser.diagnose().cause
