import pytest

from vllm_compat.checks import blame
from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.errors import HarnessError, NoUsableGpu, Untested

RUNNER, POOLER = "vllm.worker.cpu_model_runner", "vllm.model_executor.layers.pooler"


def crash(*modules, kind="ValueError", conditions=(), function="run", deliberate=True):
    frames = [Frame(module, "", 1, function, "", list(conditions)) for module in modules]
    return Crash(kind, "a message", deliberate, frames=frames)


def missing(module):
    return Crash("ModuleNotFoundError", f"No module named {module!r}", frames=crash(POOLER).frames)


@pytest.mark.parametrize(
    "limit",
    [
        crash(POOLER, RUNNER),
        crash(POOLER, "vllm_compat_worker.standins.attention", kind="NotImplementedError"),
        crash(POOLER, "torch._ops"),
        crash("vllm.engine.arg_utils", conditions=["current_platform.is_cpu()"]),
        crash(POOLER, function="dispatch_cpu_gemm"),
        crash(POOLER, "triton.runtime.interpreter", "vllm.models.a_kernel"),
        missing("tilelang.language"),
    ],
)
def test_a_limit_of_the_cpu_path_is_untested_but_counts_on_a_gpu(limit):
    with pytest.raises(Untested):
        blame.rule_out_machine(limit, "cpu")
    assert blame.rule_out_machine(limit, "cuda") is None


def test_passing_through_cpu_code_excuses_nothing():
    assert not blame.is_cpu_limit(crash(RUNNER, POOLER, conditions=["dimensions"]))
    assert not blame.is_cpu_limit(missing("cudatext"))


def test_exhaustion_and_our_own_mistakes_are_never_the_models():
    with pytest.raises(Untested):
        blame.rule_out_machine(crash(POOLER, kind="torch.OutOfMemoryError"), "cuda")
    with pytest.raises(HarnessError):
        blame.rule_out_machine(crash("vllm_compat_worker.probes.engine"), "cuda")


@pytest.mark.parametrize(
    "message",
    ["[Errno 28] No space left on device", "I/O error: No space left on device (os error 28)"],
)
def test_a_full_disk_is_our_trouble_whichever_library_meets_it(message):
    with pytest.raises(HarnessError):
        blame.rule_out_machine(Crash("Error", message, frames=crash(POOLER).frames), "cpu")


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        (crash("vllm.config", function="create_engine_config"), True),
        (crash("vllm.config", function="create_engine_config", deliberate=False), False),
        (crash("vllm.model_executor.models.utils", function="load_weights"), False),
    ],
)
def test_only_a_deliberate_early_error_is_a_refusal(error, is_refusal):
    assert blame.is_refusal_of_model(error, is_registered=True) == is_refusal


@pytest.mark.parametrize(
    "frames",
    [
        [POOLER, "vllm_compat_worker.standins.layers"],
        [POOLER, "vllm_compat_worker.standins.arguments", "inspect"],
        [RUNNER, "vllm_compat_worker.standins.install"],
    ],
)
def test_a_bug_in_a_stand_in_is_ours_and_the_rule_is_named(frames):
    with pytest.raises(HarnessError) as stop:
        blame.rule_out_machine(crash(*frames, kind="NameError"), "cpu")
    assert stop.value.rule == "stand-in-bug"


def test_passing_through_a_stand_in_excuses_nothing():
    through = crash(RUNNER, "vllm_compat_worker.standins.layers", POOLER, kind="NameError")
    assert blame.rule_out_machine(through, "cpu") is None


@pytest.mark.parametrize(
    "trouble",
    [
        Crash("RuntimeError", "CUDA error: out of memory", frames=crash(POOLER).frames),
        Crash(
            "RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED", frames=crash(POOLER).frames
        ),
        crash(
            "vllm.v1.worker.gpu_worker",
            kind="AssertionError",
            function="determine_available_memory",
        ),
        crash(
            "vllm.v1.worker.gpu_worker", conditions=["self.init_snapshot.free_memory < requested"]
        ),
        crash("vllm.worker.worker", function="raise_if_cache_size_invalid"),
        crash(POOLER, "triton.runtime.build", kind="RuntimeError"),
        crash(POOLER, "flashinfer.jit.cpp_ext", "subprocess", kind="FileNotFoundError"),
    ],
)
def test_a_cards_memory_and_a_missing_compiler_are_the_machines(trouble):
    with pytest.raises(NoUsableGpu):
        blame.rule_out_machine(trouble, "cuda")


def test_a_model_that_crashes_while_memory_is_measured_is_still_at_fault():
    failing = crash(POOLER)
    failing.frames[:0] = crash(
        "vllm.v1.worker.gpu_worker", function="determine_available_memory"
    ).frames
    assert blame.rule_out_machine(failing, "cuda") is None
    assert blame.rule_out_machine(crash(POOLER, "triton.compiler.compiler"), "cuda") is None
