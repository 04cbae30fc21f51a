import pytest
from hazards import HAZARDS
from twin import assert_exact, checkpointer, observe


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.parametrize("variant", ["plain", "nested", "selective", "offload", "callback"])
def test_is_exact_or_names_the_cause(name, variant, reentrant, tmp_path):
    options = {
        "selective": {"keep": ["addmm"]},
        "offload": {"offload": tmp_path},
        "callback": {"after_backward": id},
    }
    run = inner = checkpointer(reentrant, **options.get(variant, {}))
    if variant == "nested":

        def run(function, *args, **kwargs):
            return inner(inner, function, *args, **kwargs)

    hazard = HAZARDS[name]
    if error := hazard.reentrant_error if reentrant else hazard.error:
        with pytest.raises(RuntimeError, match=error):
            observe(hazard.step, run)
    else:
        assert_exact(hazard.step, run, up_to_order=reentrant and hazard.up_to_order)
