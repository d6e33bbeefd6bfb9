"""Each curve rule on the failure that it is for, with the numbers that its advice must carry."""

import numpy as np
import pytest

import mlflow_doctor as md
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import NonFiniteOrigin
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, loop_evidence, make_run
from tests.curves import changed, every, falling, flat, follow, noisy

LOSS = falling()
STEPS = np.arange(600)
AFTER = slice(400, None)


def advice(found):
    return " ".join(found.suggestions)


class TestNonFinite:
    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_a_loss_that_stays_non_finite(self, value):
        found = assert_fires(md.NonFinite(), make_run(loss=changed(LOSS, AFTER, value)), severity="critical", step=400)
        assert (found.last_good_step, found.count) == (399, 1)

    def test_the_trainer_hides_nan_as_zero(self):
        _, report = follow({"loss": changed(LOSS, AFTER, 0), "grad_norm": changed(flat(), AFTER, np.nan)})
        assert [(found.rule, found.step) for found in report.causes] == [("non-finite", 400)]
        assert report.status == "critical"

    def test_a_nan_that_recovered_is_one_warning_with_a_count(self):
        found = assert_fires(md.NonFinite(), make_run(loss=changed(LOSS, [50, 90, 91], np.nan)), severity="warning")
        assert (found.step, found.count) == (50, 2)

    def test_under_fp16_a_rare_nan_is_info_and_a_lasting_one_suggests_bf16(self):
        assert_quiet(md.NonFinite(), make_run(loss=changed(LOSS, 50, np.nan), params={"fp16": True}))
        run = make_run(loss=changed(LOSS, AFTER, np.nan), params={"fp16": True})
        assert "bf16" in advice(assert_fires(md.NonFinite(), run))

    def test_validation_and_side_metrics_matter_less(self):
        assert_fires(md.NonFinite(), make_run(loss=LOSS, val_loss=[1, 0.9, np.nan]), severity="warning")
        assert_fires(md.NonFinite(), make_run(loss=LOSS, f1=[np.nan, 0.5]), severity="info")

    def test_the_first_layer_is_named_when_the_loop_was_watched(self):
        loop = loop_evidence(NonFiniteOrigin(400, "weight", "encoder.3.weight"))
        found = assert_fires(md.NonFinite(), make_run(loss=changed(LOSS, AFTER, np.nan), evidence=loop))
        assert "encoder.3.weight" in [item.metric for item in found.evidence]


class TestSpikesAndDivergence:
    def test_a_spike_that_recovered_is_a_bad_batch_and_no_divergence(self):
        warnings, report = follow({"loss": changed(LOSS, [300, 450], 9), "lr": np.full(600, 1e-3)})
        assert [(step, found.rule) for step, found in warnings] == [(300, "loss-spike")]
        assert report.flagged_rules == ["loss-spike"]
        assert (report.diagnoses[0].count, report.diagnoses[0].step) == (2, 300)
        assert "bad batch" in report.diagnoses[0].explanation

    def test_a_jump_that_stays_is_a_divergence(self):
        metrics = {"loss": changed(LOSS, AFTER, flat(6, 200)), "lr": np.full(600, 3e-3), "grad_norm": flat(2)}
        (cause,) = follow(metrics)[1].causes
        assert (cause.rule, cause.severity, cause.step, cause.last_good_step) == ("divergence", "critical", 400, 399)
        assert "from 0.003 to 0.0003" in advice(cause)
        assert "Clip the gradient norm at 3" in advice(cause)

    def test_a_slow_climb(self):
        assert_fires(md.Divergence(), make_run(loss=LOSS + np.maximum(0, STEPS - 300) / 150))

    def test_a_short_log_that_explodes(self):
        assert follow({"loss": [2.0, 9.0, 150.0, 4e4, 3e9, 1e20]})[1].flagged_rules == ["lr-too-high", "divergence"]

    def test_a_pretrained_model_that_is_ruined_by_its_first_step_has_not_come_back(self):
        loss = np.r_[4.0, noisy(np.interp(range(59), [0, 12, 45, 58], [19, 60, 9, 7.4]))]
        _, report = follow({"loss": loss, "lr": np.linspace(0.05, 0, 60)})
        assert (report.flagged_rules, report.status) == (["lr-too-high", "divergence"], "critical")
        assert report.diagnoses[0].suggestions[0] == "Lower the learning rate from 0.05 to 0.0005."

    def test_a_wild_loss_does_not_hide_its_own_rise(self):
        _, report = follow({"loss": [4.6, 19.3, 48.1, 28.2, 26.0, 29.0, 19.3, 18.1]}, {"learning_rate": 0.05})
        assert (report.flagged_rules, report.status) == (["lr-too-high", "divergence"], "critical")

    def test_a_plain_ratio(self):
        run = make_run(loss=changed(LOSS, 500, 0.9))
        assert_quiet(md.LossSpike(), run)
        assert_fires(md.LossSpike(ratio=1.5, window=20), run, step=500)
        assert_quiet(md.LossSpike(ratio=2, window=20), run)

    def test_cooldown_announces_a_recurring_spike_again(self):
        spiky = {"loss": changed(LOSS, [200, 230, 500], 9)}
        warnings, _ = follow(spiky, config={"rules": {"loss-spike": {"cooldown": 200}}})
        assert [step for step, _ in warnings] == [200, 500]


class TestCollapse:
    def test_labels_masked_midway(self):
        warnings, report = follow({"loss": changed(LOSS, AFTER, 0), "grad_norm": changed(flat(), AFTER, 0)})
        assert warnings[0][0] <= 403
        assert [(found.rule, found.last_good_step) for found in report.causes] == [("loss-collapse", 399)]

    def test_a_negative_loss_can_collapse_too(self):
        assert follow({"loss": changed(LOSS - 3, AFTER, 0)})[1].flagged_rules == ["loss-collapse"]

    def test_every_step_skipped_under_fp16(self):
        _, report = follow({"loss": np.zeros(40), "learning_rate": np.zeros(40)}, {"fp16": True})
        assert set(report.flagged_rules) == {"loss-collapse", "lr-anomaly"}
        assert "bf16" in report.diagnoses[0].suggestions[0]

    def test_grpo_with_equal_rewards(self):
        _, report = follow({"loss": np.zeros(60), "grad_norm": np.zeros(60), "reward": np.ones(60)})
        assert "equal rewards" in advice(report.diagnoses[0])

    @pytest.mark.parametrize(("epochs", "severity"), [(3, "warning"), (50, "info"), (None, "info")])
    def test_a_gradual_fall_to_zero_is_a_warning_only_on_data_that_was_new(self, epochs, severity):
        metrics = {"loss": np.round(np.exp(-STEPS / 10), 4)}
        if epochs:
            metrics["epoch"] = np.linspace(0, epochs, len(STEPS))
        (found,) = md.LossCollapse().detect(make_run(metrics))
        assert found.severity == severity


class TestStandingStill:
    @pytest.mark.parametrize(("params", "choices"), [({}, 10), ({"vocab_size": 50257}, 50257)])
    def test_at_chance(self, params, choices):
        found = assert_fires(md.NotLearning(), make_run(loss=flat(np.log(choices), noise=0.005), params=params))
        assert found.severity == "critical"
        assert f"ln({choices})" in found.evidence[0].observation

    def test_dpo_fixed_at_ln_2(self):
        warnings, _ = follow({"loss": np.full(60, 0.6931), "rewards/chosen": np.zeros(60)})
        assert [found.rule for _, found in warnings] == ["not-learning"]

    def test_identical_evaluations_mean_frozen_weights_and_not_a_low_rate(self):
        _, report = follow({"loss": flat(230, noise=0.1), "val_loss": every(60, [231.5] * 10), "lr": [1e-6] * 600})
        assert report.flagged_rules == ["not-learning"]
        assert "weights are not changing" in advice(report.diagnoses[0])

    def test_epochs_count_as_long_enough(self):
        assert_skipped(md.NotLearning(), make_run(loss=flat(5, 20, 0.005)))
        assert_fires(md.NotLearning(), make_run(loss=flat(5, 20, 0.005), params={"epochs": 20}))

    def test_batches_are_not_steps_under_long_accumulation(self):
        run = make_run(loss=flat(5), evidence=[LoopCounts(steps=2, backwards=600)])
        assert "accumulated" in assert_skipped(md.NotLearning(), run)

    def test_a_declared_warm_up_is_waited_for(self):
        run = make_run(loss=flat(5), params={"warmup_steps": 2000}, finished=False)
        assert "warm-up" in assert_skipped(md.NotLearning(), run)

    def test_too_low_a_rate(self):
        loss = noisy(np.linspace(5, 4.9, 600), 0.002)
        (cause,) = follow({"loss": loss, "lr": np.full(600, 2e-6)})[1].causes
        assert (cause.rule, advice(cause)) == ("lr-too-low", "Raise the learning rate to 6e-5.")
        assert_quiet(md.LrTooLow(), make_run(loss=loss, lr=np.full(600, 1e-3)))

    @pytest.mark.parametrize(("optimizer", "severity"), [("SGD", "warning"), ("AdamW", "info")])
    def test_a_fine_tuning_rate_is_too_low_for_sgd(self, optimizer, severity):
        run = make_run(loss=noisy(np.linspace(5, 4.9, 600), 0.002), params={"lr": 2e-5, "optimizer": optimizer})
        assert_fires(md.LrTooLow(), run, severity=severity)

    def test_convergence_is_info_and_a_plateau_at_chance_is_not_learning(self):
        assert_fires(md.Plateau(), make_run(loss=falling(pace=0.02)), severity="info")
        stuck = make_run(loss=falling(600, 6, np.log(7), 0.02, 0.005), params={"num_classes": 7})
        assert_fires(md.NotLearning(), stuck, severity="critical")
        assert not diagnose(md.Plateau(), stuck)

    def test_no_plateau_while_validation_improves_by_epoch(self):
        assert not diagnose(md.Plateau(), make_run(loss=falling(pace=0.02), val_loss=np.linspace(2, 1, 20)))

    def test_a_loss_that_fell_only_at_its_first_point_has_not_converged(self):
        assert not diagnose(md.Plateau(), make_run(loss=np.r_[4.7, flat(3.9, 40, 0.002)], val_loss=[3.9, 3.89, 3.9]))

    def test_a_split_may_be_named_by_two_letters(self):
        run = make_run(loss_tr=falling(60), loss_te=noisy(np.interp(range(60), [0, 20, 59], [2.5, 1, 2]), 0.01))
        assert_fires(md.Overfitting(), run)

    def test_a_plain_patience(self):
        run = make_run(loss=np.r_[np.linspace(2, 1, 100), np.ones(100)])
        assert 90 <= assert_fires(md.Plateau(patience=80, min_change=0.01), run).step <= 105
        assert_quiet(md.Plateau(patience=150), run)


class TestOverfitting:
    RISING = every(50, [1.5, 1.0, 0.8, 0.7, 0.72, 0.76, 0.8, 0.86, 0.9, 0.95, 1.0, 1.04])

    def test_names_the_best_step(self):
        found = assert_fires(md.Overfitting(), make_run(loss=LOSS, val_loss=self.RISING), step=199)
        assert "checkpoint from step 199" in advice(found)

    def test_is_info_when_the_best_model_is_restored(self):
        run = make_run(loss=LOSS, val_loss=self.RISING, params={"load_best_model_at_end": True})
        assert_fires(md.Overfitting(), run, severity="info")

    def test_boosted_trees_get_advice_about_trees(self):
        run = make_run(loss=LOSS, val_loss=self.RISING, params={"num_boost_round": 600})
        assert assert_fires(md.Overfitting(), run).suggestions[0] == "Keep the first 200 trees, or stop early."

    def test_three_epochs_are_enough_at_the_end(self):
        assert_fires(md.Overfitting(), make_run(loss=LOSS, eval_loss=every(200, [0.4, 0.47, 0.58])), step=199)

    def test_validation_counted_in_epochs_beside_batches(self):
        assert_fires(md.Overfitting(), make_run(loss=LOSS, val_loss=self.RISING.values()), step=3)

    def test_memorising(self):
        run = make_run(loss=np.geomspace(200, 1e-4, 600), val_loss=every(50, [60, 22, *[20] * 10]))
        assert "far above" in assert_fires(md.Overfitting(), run).problem


class TestGradients:
    def test_growth_by_orders_of_magnitude(self):
        norms = flat(noise=0.2) * 10 ** np.clip((STEPS - 400) / 20, 0, 5)
        assert "Clip the gradient norm at 2" in advice(assert_fires(md.GradientExplosion(), make_run(grad_norm=norms)))

    def test_a_spike_matters_unless_clipping_caught_it(self):
        metrics = {"loss": LOSS, "grad_norm": changed(flat(noise=0.2), 300, 1e5)}
        assert_fires(md.GradientExplosion(), make_run(metrics), step=300)
        assert_fires(md.GradientExplosion(), make_run(metrics, params={"max_grad_norm": 1}), severity="info")

    def test_vanishing(self):
        run = make_run(loss=LOSS, grad_norm=changed(flat(), AFTER, 1e-9))
        assert assert_fires(md.GradientVanishing(), run, step=400).last_good_step == 399

    def test_negligible_from_the_start(self):
        assert_fires(md.GradientVanishing(), make_run(loss=flat(5), grad_norm=flat(1e-10)), step=0)

    def test_plain_limits(self):
        run = make_run(loss=LOSS, grad_norm=changed(changed(flat(), 100, 12), AFTER, 0.01))
        assert_quiet(md.GradientExplosion(), run)
        assert_quiet(md.GradientVanishing(), run)
        assert_fires(md.GradientExplosion(max_norm=10), run, step=100)
        assert_fires(md.GradientVanishing(min_norm=0.05), run, step=400)

    def test_noise_is_a_warning_only_when_nothing_is_learned(self):
        assert_fires(md.GradientNoise(), make_run(loss=LOSS, grad_norm=flat(noise=1.5)), severity="info")
        found = assert_fires(
            md.GradientNoise(), make_run(loss=flat(5), grad_norm=flat(noise=1.5), params={"batch_size": 2})
        )
        assert "batch size (8)" in advice(found)


class TestLearningRate:
    def test_trouble_as_the_warm_up_peaks(self):
        loss = noisy(np.interp(STEPS, [0, 80, 130, 599], [3, 1, 9, 8]))
        (cause,) = follow({"loss": loss, "lr": np.minimum(STEPS / 150, 1) * 0.1})[1].causes
        assert (cause.rule, cause.suggestions[0]) == ("lr-too-high", "Lower the learning rate from 0.1 to 0.006.")

    def test_a_nan_out_of_a_calm_curve_is_not_blamed_on_the_rate(self):
        assert follow({"loss": changed(LOSS, AFTER, np.nan), "lr": np.full(600, 0.1)})[1].flagged_rules == [
            "non-finite"
        ]

    def test_a_jump_explains_the_rest(self):
        _, report = follow({"loss": changed(LOSS, AFTER, flat(8, 200)), "lr": changed(np.full(600, 1e-3), AFTER, 0.1)})
        assert [found.rule for found in report.causes] == ["lr-anomaly"]
        assert {"lr-too-high", "divergence"} <= {found.rule for found in report.symptoms_of(report.causes[0])}

    def test_a_schedule_that_ends_halfway_is_caught_at_once_if_max_steps_is_known(self):
        metrics = {"loss": falling(pace=0.05), "lr": np.maximum(0, 1e-3 * (1 - STEPS / 300))}
        ((step, found),) = follow(metrics, {"max_steps": 600})[0]
        assert (found.rule, found.step) == ("lr-anomaly", 300)
        assert step <= 304
        assert "50% of the way" in found.evidence[0].observation
        assert follow(metrics)[1].flagged_rules == ["lr-anomaly"]

    def test_a_negative_rate(self):
        assert_fires(md.LrAnomaly(), make_run(lr=1e-3 * (1 - STEPS / 300)), severity="critical", step=301)

    def test_a_plain_jump(self):
        run = make_run(loss=LOSS, lr=changed(np.full(600, 1e-3), AFTER, 2.5e-3))
        assert_quiet(md.LrAnomaly(), run)
        assert_fires(md.LrAnomaly(max_jump=2), run)


class TestSlowSteps:
    SECONDS = changed(flat(0.5), AFTER, flat(2.0, 200))

    def timed(self, seconds):
        return make_run(loss=md.Series("loss", STEPS, LOSS, 1.7e9 + np.cumsum(seconds)))

    def test_from_a_logged_step_time(self):
        assert "4" in assert_fires(md.SlowSteps(), make_run(step_time=self.SECONDS), step=400).problem

    def test_from_timestamps(self):
        assert_fires(md.SlowSteps(), self.timed(self.SECONDS), step=400)

    def test_from_a_running_clock(self):
        assert_fires(md.SlowSteps(), make_run(time=np.cumsum(self.SECONDS)), step=400)
        assert_quiet(md.SlowSteps(), make_run(time=np.cumsum(flat(0.5))))

    def test_from_the_time_between_log_calls(self, monkeypatch):
        doctor = md.Doctor({"select": "slow-steps"})
        for step, now in enumerate(1.7e9 + np.cumsum(self.SECONDS)):
            monkeypatch.setattr("time.time", lambda now=now: now)
            doctor.log(step, loss=LOSS[step])
        assert [found.rule for found in doctor.diagnoses] == ["slow-steps"]

    def test_bursts_say_nothing_of_speed(self):
        assert "bursts" in assert_skipped(md.SlowSteps(), self.timed(changed(np.zeros(600), slice(0, None, 40), 30)))

    def test_a_plain_ratio(self):
        run = make_run(step_time=changed(flat(0.01), AFTER, 0.016))
        assert diagnose(md.SlowSteps(), run) == []
        assert_fires(md.SlowSteps(ratio=1.5), run)
