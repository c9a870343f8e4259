import pytest
import torch

from tests.audit.ranks import SHARDINGS
from tests.two_ranks import run_two_ranks


@pytest.mark.slow
def test_sharded_models_get_the_whole_models_report_and_train_as_before(tmp_path):
    ranks = run_two_ranks("tests.audit.ranks", tmp_path)
    assert [bool(results["whole"].advice) for results in ranks] == [True, False]
    for results in ranks:
        whole = results["whole"]
        for name in SHARDINGS:
            (report, gradients), (_, expected) = results[name]
            assert report.saved_bytes == whole.saved_bytes, name
            assert (report.advice, report.advised_bytes) == (whole.advice, whole.advised_bytes)
            assert expected
            torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
