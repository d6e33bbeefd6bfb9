"""Returns that dip or collapse, scores of rankings, and losses that a rule once overlooked."""

import numpy as np
import pytest

from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.rules.curves import RewardCollapse
from mlflow_doctor.testing import assert_fires, make_run
from tests.cli.test_compare import compared
from tests.curves import changed, every, falling, flat, noisy
from tests.rules.curves.test_verdicts import causes, verdict


def episodes(steps, levels, until, seed):
    """Returns that equal the lengths of their episodes, as CartPole's do."""
    random, step, points = np.random.default_rng(seed), 0, {}
    while step < until:
        length = max(8, int(random.gamma(6, np.interp(step, steps, levels) / 6)))
        step += length
        points[step] = length
    return {"episodic_return": points}


@pytest.mark.parametrize("seed", range(5))
def test_a_dip_as_learning_starts_is_no_collapse_but_the_loss_of_a_good_policy_is(seed):
    steps = [0, 3000, 8000, 10_000, 11_000]
    for until in (13_000, 15_000, 18_000):
        assert causes(verdict(episodes(steps, [20, 20, 40, 40, 13], until, seed), finished=False)) == []
    lost = episodes([0, 3000, 8000, 30_000, 31_000], [20, 20, 200, 200, 13], 36_000, seed)
    assert causes(verdict(lost, finished=False)) == ["reward-collapse"]


def test_what_came_before_the_first_update_was_not_learned():
    returns = {"reward": noisy(np.interp(range(300), [0, 60, 100, 110], [20, 100, 100, 25]))}
    assert causes(verdict(returns, finished=False)) == ["reward-collapse"]
    assert causes(verdict(returns, finished=False, params={"learning_starts": 110})) == []


@pytest.mark.parametrize("length", [*range(150, 1000, 70), 3000, 50_000])
def test_a_collapse_is_not_forgotten_until_it_heals(length):
    reward = np.interp(range(length), [0, 50, 79, 80], [0, 100, 100, 10])
    reward += np.random.default_rng(length).normal(0, 4, length)
    assert causes(verdict({"reward": reward}, finished=False)) == ["reward-collapse"]
    assert causes(verdict({"reward": changed(reward, slice(length // 2, None), 100)}, finished=False)) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_few_lucky_episodes_are_no_peak(seed):
    successes = np.random.default_rng(seed).random(3000) < 0.25
    assert causes(verdict({"reward": successes.astype(float)})) == []


def test_steps_before_the_first_logged_point_count_towards_the_patience():
    loss = dict(zip(range(5, 81, 5), flat(np.log(32), 16, noise=0.003), strict=True))
    assert causes(verdict({"loss": loss}, params={"batch_size": 32})) == ["not-learning"]


@pytest.mark.parametrize(
    "name",
    [
        "ndcg@10",
        "nDCG_at_10",
        "ndcg10",
        "mrr",
        "hit_rate",
        "hits@1",
        "HR@10",
        "recall_at_20",
        "Recall_20",
        "mAP",
        "map@k",
    ],
)
def test_a_ranking_score_has_a_role_and_a_direction(name):
    assert (recognise(f"val/{name}", {}).role, recognise(f"train/{name}", {}).role) == ("eval_score", "train_score")
    assert compared({f"val/{name}": [0.1, 0.2]}, {f"val/{name}": [0.1, 0.4]}).verdict == "worse"


@pytest.mark.parametrize("name", ["cache_hit_rate", "val_hr", "precision", "recall_1", "val_recall_5", "lr_at_10"])
def test_other_names_are_no_ranking_score(name):
    assert recognise(name, {}).role not in ("eval_score", "train_score")


def test_a_bare_hit_rate_is_not_taken_for_a_validation_score():
    assert recognise("hit_rate", {}).role == "train_score"


def test_a_ranking_score_that_is_always_zero_is_no_better_than_a_guess():
    def run(scores):
        return verdict({"loss": falling(600, 0.6, 0.02, pace=0.3), "val/ndcg@10": every(20, scores)})

    assert causes(run(np.zeros(30))) == ["not-learning"]
    assert not causes(run(np.interp(range(30), [0, 5, 29], [0, 0, 0.05])))


@pytest.mark.parametrize(("rows", "found"), [(127, ["not-learning"]), (256, ["not-learning"]), (180, [])])
def test_a_contrastive_loss_over_two_views_or_several_ranks(rows, found):
    loss = falling(600, 9, np.log(rows), pace=0.03, noise=0.001)
    assert causes(verdict({"loss": loss}, params={"batch_size": 64})) == found


@pytest.mark.parametrize("name", ["val/ndcg@10", "ndcg_at_10", "val_recall_20", "val_hr_20"])
def test_a_small_ranking_score_can_overfit(name):
    def run(last):
        scores = noisy(np.interp(range(30), [0, 10, 29], [0.01, 0.08, last]), 0.01)
        return verdict({"loss": falling(600, 0.6, 0.02, pace=0.3), name: every(20, scores)})

    assert (causes(run(0.05)), causes(run(0.08))) == (["overfitting"], [])


def test_two_ranking_scores_are_not_taken_for_one():
    assert compared({"val_ndcg@10": [0.1, 0.2]}, {"val_mrr": [0.1, 0.4]}).verdict == "unknown"


@pytest.mark.parametrize("lost", ["g_loss", "d_loss"])
def test_either_loss_of_a_gan_counts_when_it_turns_nan(lost):
    losses = {"g_loss": flat(), "d_loss": flat(seed=1)}
    losses[lost] = changed(losses[lost], slice(300, None), np.nan)
    assert verdict(losses).status == "critical"


def test_a_nan_in_a_part_of_a_finite_total_is_only_info():
    assert verdict({"loss": falling(), "aux_loss": np.full(600, np.nan)}).status == "healthy"


def test_a_return_that_has_only_fallen_is_info_if_we_cut_the_run_short():
    falls = {"episodic_return": noisy(np.interp(range(200), [0, 60, 199], [22, 10, 10]), 0.05)}
    assert_fires(RewardCollapse, make_run(falls), severity="warning")
    assert_fires(RewardCollapse, make_run(falls, evidence=[Ending(how="stopped")]), severity="info")
