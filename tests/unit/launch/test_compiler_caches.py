import pytest
from support.factories import build_workload, make_document

from ttmodel.launch.compiler_caches import get_compiler_cache_env

VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@pytest.mark.parametrize("kind", ["vllm", "vllm-plugin", "vllm-fork", "tt-dit-server", "http-server"])
def test_the_compilers_of_every_kind_write_to_the_compile_cache(kind):
    env = build_workload(make_document(kind)).env
    assert all(env[name].startswith("/cache/") for name in VARIABLES)


def test_the_kind_vllm_keeps_the_directories_of_its_stored_caches():
    env = build_workload(make_document("vllm")).env
    assert [env[name] for name in VARIABLES[:2]] == ["/cache/inductor", "/cache/inductor/triton/0"]


def test_package_and_user_values_take_precedence():
    env = build_workload(make_document(env={"TRITON_CACHE_DIR": "/package"}), env={"CUDA_CACHE_PATH": "/user"}).env
    assert [env[name] for name in VARIABLES] == ["/cache/inductor", "/package", "/user"]


def test_a_variable_of_the_image_is_not_overridden():
    env = get_compiler_cache_env("http-server", ["TRITON_CACHE_DIR=/opt/kernels", "CUDA_CACHE_PATH="])
    assert sorted(env) == ["CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"]
