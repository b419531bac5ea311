import numpy as np
import pytest

from fastpoi.evaluation.metrics import rank_metrics, standard_error


def test_metrics_worked_out_on_paper():
    # Ranks 1, 3, 7 and 15 have the gains 1, 1/2, 1/3 and 1/4.
    metrics = rank_metrics([1, 3, 7, 15, 105])
    expected = {
        **{"acc@1": 1 / 5, "acc@5": 2 / 5, "acc@10": 3 / 5, "acc@20": 4 / 5},
        **{"recall@1": 1 / 5, "recall@5": 2 / 5, "recall@10": 3 / 5, "recall@20": 4 / 5},
        **{"ndcg@1": 1 / 5, "ndcg@5": 3 / 10, "ndcg@10": 11 / 30, "ndcg@20": 5 / 12},
        **{"precision@1": 0.2, "precision@5": 0.08, "precision@10": 0.06, "precision@20": 0.04},
        **{"f1@1": 1 / 5, "f1@5": 2 / 15, "f1@10": 6 / 55, "f1@20": 8 / 105},
        "mrr": 163 / 525,
    }
    assert metrics == pytest.approx(expected)


def test_a_rank_on_the_cutoff_is_a_hit():
    assert rank_metrics([10, 11])["acc@10"] == 0.5


def test_standard_errors_worked_out_on_paper():
    values = np.array([1.0, 1.0, 0.0, 0.0])
    assert standard_error(values, np.arange(4)) == pytest.approx(values.std(ddof=1) / 2)
    assert standard_error(values, np.array([0, 0, 5, 5])) == pytest.approx(0.5)  # two users, not four targets
    assert standard_error(values, np.zeros(4, int)) == 0


@pytest.mark.parametrize("ranks", [[], [0, 1], [[1]]])
def test_what_are_not_ranks_is_refused(ranks):
    with pytest.raises(ValueError, match="ranks must be"):
        rank_metrics(ranks)
