import pytest
from stage_doubles import crash, death, hang

from vllm_compat.checks import blame
from vllm_compat.checks.model.blame.card import QUANTIZED_LOAD, lacks_values
from vllm_compat.core.errors import Untested

MODEL = "vllm.model_executor.models.some"


def failed(kind, message, module=MODEL):
    return crash(module, message=message, kind=kind, on_purpose=False)


@pytest.mark.parametrize(
    ("stop", "is_ours"),
    [
        (failed("RuntimeError", "Tensor.item() cannot be called on meta tensors"), True),
        (failed("RuntimeError", "Tensor on device meta is not on the expected device cpu!"), True),
        (
            failed(
                "NotImplementedError", "Could not run 'x' with arguments from the 'Meta' backend"
            ),
            True,
        ),
        (failed("vllm_compat_worker.weights.tracking.NeedsValues", "x"), True),
        (failed("KeyError", "meta"), False),
        (failed("RuntimeError", "size mismatch in meta llama's head"), False),
        (crash(MODEL, message="This checkpoint has no meta tensor list"), False),
    ],
)
def test_only_torchs_own_word_on_the_meta_device_is_our_limit(stop, is_ours):
    assert lacks_values(stop) == is_ours


@pytest.mark.parametrize(
    ("stop", "is_ours"),
    [
        (failed("ModuleNotFoundError", "No module named 'librosa'"), True),
        (failed("ModuleNotFoundError", "No module named 'vllm._C'"), True),
        (failed("ModuleNotFoundError", "No module named 'flashinfer.fused_moe'"), True),
        (failed("ImportError", "libcudart.so.12: cannot open shared object file"), True),
        (failed("ImportError", "cannot import name 'Old' from 'transformers.models.x'"), False),
        (failed("ModuleNotFoundError", "No module named 'transformers.models.gone'"), False),
        (hang(), True),
        (death(), True),
    ],
)
def test_an_import_that_fails_between_installed_packages_is_the_releases(stop, is_ours):
    failure = blame.Failure(stop, "rehearsal")
    if is_ours:
        with pytest.raises(Untested):
            blame.apply(QUANTIZED_LOAD, failure)
    else:
        assert blame.apply(QUANTIZED_LOAD, failure) is None
