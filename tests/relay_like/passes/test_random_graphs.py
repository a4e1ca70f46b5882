from random import Random

import pytest

from relay_like import passes
from tests.support.relay_like.graph_generator import make_random_module
from tests.support.relay_like.graph_helpers import check_graph


@pytest.mark.parametrize("seed", range(50))
def test_passes_kernels_and_library_match_the_reference(seed):
    """A third of the seeds use the default passes. The others disable one or two."""
    main = make_random_module(seed).main
    disabled_passes = Random(seed).sample(sorted(passes.OPTIONAL_PASSES), seed % 3)
    check_graph(main.params, main.outputs, disabled=disabled_passes)
