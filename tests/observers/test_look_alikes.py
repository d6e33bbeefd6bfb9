"""Healthy loops that resemble a bug. None may get a warning, at any time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

from tests.observers.loops import Images, Loop, Net, Regression, Sliced, Tokens, data, mlp, watch
from tests.observers.verdicts import LookAlikes, assert_quiet

healthy = LookAlikes()


@healthy
class ZeroesThroughData(Loop):
    def zero(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()


@healthy
class OnlyLayerReadsAConstant(Loop):
    def constant(self, x):
        return torch.linspace(0, 1, 8)[None]

    def make_model(self):
        model = nn.Linear(8, 8)
        model.scale = nn.Parameter(torch.ones(8))
        return model

    def loss(self, x, y):
        return (x * self.model.scale - self.model(self.constant(x))).square().mean()


@healthy
class OnlyLayerReadsZeros(OnlyLayerReadsAConstant):
    def constant(self, x):
        return torch.zeros_like(x)


@healthy
class AssignsNone(Loop):
    def zero(self):
        for parameter in self.model.parameters():
            parameter.grad = None


@healthy
class AccumulatesOverHundredsOfBatches(Sliced):
    batch_size, epochs = 2, 2

    def train_step(self, x, y):
        loss = self.loss(x, y)
        loss.backward()
        if self.step % 300 == 299:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss


@healthy
class StepsOnceAnEpoch(Loop):
    epochs, batch_size = 24, 80

    def batches(self):
        return self.loader(shuffle=False)

    def train_step(self, x, y):
        loss = self.loss(x, y)
        loss.backward()
        return loss

    def end_epoch(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


@healthy
class StepsOnceAnEpochOnSlices(StepsOnceAnEpoch):
    batches = Sliced.batches


@healthy
class FullBatchOnATrainingSplit(Loop):
    def batches(self):
        return [(self.x[:400], self.y[:400])] * 20


@healthy
class FullBatchFromALoader(Loop):
    epochs, batch_size = 30, 640

    def batches(self):
        return self.loader(shuffle=False)


@healthy
class ReusesEachBatch(Loop):
    epochs = 1

    def batches(self):
        return (batch for batch in self.loader() for _ in range(8))


@healthy
class Lbfgs(FullBatchOnATrainingSplit):
    epochs = 1

    def make_model(self):
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    def make_optimizer(self):
        return torch.optim.LBFGS(self.model.parameters(), 0.1, max_iter=4, line_search_fn="strong_wolfe")

    def train_step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(self.x, self.y)
            loss.backward()
            return loss

        return self.optimizer.step(closure)


@healthy
class UpdatesByHand(Loop):
    def update(self):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.1 * parameter.grad


@healthy
class CompilesAStepThatHasNoBreak(Loop):
    """So no hook runs, and the step is not seen."""

    def make_optimizer(self):
        if torch.__version__ < "2.9":
            pytest.skip("needs torch 2.9: an older one has no Muon")
        self.model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 3, bias=False))
        optimizer = torch.optim.Muon(self.model.parameters(), 0.01)
        self.update = torch.compile(optimizer.step, backend="eager")
        return optimizer


@healthy
class SaliencyWithNoOptimizer(Loop):
    def make_optimizer(self):
        return None

    def train_step(self, x, y):
        score = self.model.eval()(x.requires_grad_()).max(1).values.sum()
        score.backward()
        return score


@healthy
class FisherInformationBeforeAndAfter(Loop):
    def prepare(self):
        for x, y in self.loader():
            self.optimizer.zero_grad()
            self.loss(x, y).backward()

    def end_epoch(self):
        super().end_epoch()
        self.prepare()


@healthy
class AdversarialTraining(Images):
    def train_step(self, x, y):
        self.model.eval()
        for _ in range(4):
            x = x.detach().requires_grad_()
            self.loss(x, y).backward()
            x = x + 0.01 * x.grad.sign()
        self.model.train()
        return super().train_step(x.detach(), y)


@healthy
class FrozenBackboneInEvalMode(Loop):
    def make_model(self):
        model = Net(norm=True)
        model.stem.requires_grad_(False)
        model.body.requires_grad_(False)
        return model

    def begin_epoch(self):
        self.model.train()
        self.model.body.eval()


@healthy
class BackboneInEvalModeToFreezeBatchNorm(FrozenBackboneInEvalMode):
    def make_model(self):
        return Net(norm=True)


@healthy
class LinearProbeWithTheWholeModelInEvalMode(FrozenBackboneInEvalMode):
    def begin_epoch(self):
        self.model.eval()


@healthy
class SpareToken(Loop):
    def make_model(self):
        model = Net()
        model.mask_token = nn.Parameter(torch.zeros(8))
        return model


@healthy
class OptimizersForStagesThatNeverCome(StepsOnceAnEpoch):
    epochs = 3

    def make_optimizer(self):
        self.spare = [torch.optim.SGD(self.model.parameters(), 0.1)]
        optimizer = super().make_optimizer()
        self.spare.append(torch.optim.LBFGS(self.model.parameters()))
        return optimizer


@healthy
class UnfreezesLater(FrozenBackboneInEvalMode):
    def begin_epoch(self):
        self.model.train().requires_grad_(True) if self.epoch else super().begin_epoch()


@healthy
class OnlyTheHeadIsInTheOptimizer(Loop):
    def make_optimizer(self):
        return torch.optim.Adam(self.model.head.parameters())


@healthy
class EvalModeChangesNothing(Loop):
    def make_model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.0), nn.GELU(), nn.Linear(16, 3))

    def begin_epoch(self):
        self.model.eval()


@healthy
class UnusedHead(Loop):
    def make_model(self):
        model = Net()
        model.other_head = nn.Linear(32, 10)
        return model


@healthy
class SpareHeadThatRuns(UnusedHead):
    def loss(self, x, y):
        features = self.model.body(self.model.stem(x))
        self.model.other_head(features)
        return F.cross_entropy(self.model.head(features), y)


@healthy
class OneTaskHeadAnEpoch(Loop):
    def make_model(self):
        model = Net()
        model.head = nn.ModuleList(nn.Linear(32, 40) for _ in range(5))
        return model

    def loss(self, x, y):
        return F.cross_entropy(self.model.head[self.epoch](self.model.body(self.model.stem(x))), y)


@healthy
class IdleExperts(Loop):
    def make_model(self):
        experts = nn.ModuleList(nn.Linear(8, 32) for _ in range(16))
        return nn.ModuleDict({"router": nn.Linear(8, 16), "experts": experts, "out": nn.Linear(32, 3)})

    def loss(self, x, y):
        weights = self.model.router(x.mean(0)).softmax(0)
        chosen = 8 + int(weights[8:11].argmax())
        return F.cross_entropy(self.model.out(weights[chosen] * self.model.experts[chosen](x)), y)


@healthy
class SparseEmbedding(Tokens):
    def make_model(self):
        return nn.Embedding(50_000, 300, sparse=True)

    def make_optimizer(self):
        return torch.optim.SparseAdam(self.model.parameters())


@healthy
class HugeDenseEmbedding(Tokens):
    epochs = 1

    def make_model(self):
        return nn.Sequential(nn.Embedding(100_000, 4), nn.Linear(4, 300))


@healthy
class OnlyPositionsAreTrainedFirst(Tokens):
    def prepare(self):
        self.model.tokens.requires_grad_(False)

    def loss(self, x, y):
        return -self.model(x).log_softmax(-1).gather(2, y[..., None]).mean()


@healthy
class Bfloat16WithStuckNormWeights(Tokens):
    rate = 2e-4

    def make_model(self):
        return super().make_model().bfloat16()


@healthy
class WarmsUpFromZeroInBfloat16(Bfloat16WithStuckNormWeights):
    def prepare(self):
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: step / 5000)

    def update(self):
        self.optimizer.step()
        self.scheduler.step()


@healthy
class WarmsUpFromZeroByEpoch(Loop):
    def prepare(self):
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda epoch: epoch / 2)

    def end_epoch(self):
        self.scheduler.step()


@healthy
class ChainOfSchedulers(WarmsUpFromZeroInBfloat16):
    make_model = Tokens.make_model

    def prepare(self):
        stages = [lr_scheduler.ConstantLR(self.optimizer, 1.0, 100), lr_scheduler.ExponentialLR(self.optimizer, 0.9)]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, stages, [100])


@healthy
class PlateauThatNeverComes(Loop):
    def prepare(self):
        self.scheduler = lr_scheduler.ReduceLROnPlateau(self.optimizer)

    def end_epoch(self):
        self.scheduler.step(1 / (1 + self.epoch))


@healthy
class TrialEndsBeforeTheFirstEpoch(WarmsUpFromZeroByEpoch):
    epochs = 1

    def prepare(self):
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)

    def batches(self):
        return (batch for _, batch in zip(range(10), self.loader(), strict=False))

    def end_epoch(self):
        pass


@healthy
class MomentumTeacherInTrainMode(Loop):
    def make_model(self):
        model = Net(norm=True)
        model.slow = copy.deepcopy(model)
        return model

    def loss(self, x, y):
        with torch.no_grad():
            target = self.model.slow(x)
        return super().loss(x, y) + F.mse_loss(self.model(x), target)

    def update(self):
        self.optimizer.step()
        for slow, fast in zip(self.model.slow.parameters(), self.model.parameters(), strict=False):
            with torch.no_grad():
                slow.lerp_(fast, 0.1)


@healthy
class TargetNetworkThatIsNotDetached(Loop):
    def prepare(self):
        self.target = copy.deepcopy(self.model)

    def loss(self, x, y):
        return super().loss(x, y) + F.mse_loss(self.model(x), self.target(x))


@healthy
class PerceptualLossInEvalMode(Loop):
    def prepare(self):
        self.judge = nn.Sequential(nn.Linear(3, 8), nn.Dropout()).eval()

    def loss(self, x, y):
        return F.mse_loss(self.judge(self.model(x)), x)


@healthy
class OptimisesAnImage(Loop):
    def make_optimizer(self):
        self.image = torch.randn(4, 8, requires_grad=True)
        return torch.optim.Adam([self.image], 0.1)

    def loss(self, x, y):
        return -self.model(self.image)[:, 0].mean()

    def end_epoch(self):
        pass


@healthy
class ValidatesANoisyLossOnAnAveragedCopy(Loop):
    def prepare(self):
        self.average = copy.deepcopy(self.model).eval()

    def end_epoch(self):
        self.average.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            self.log(self.step, val_loss=F.cross_entropy(self.average(self.x + torch.randn(640, 8)), self.y).item())


@healthy
class PseudoLabelsEachStep(Loop):
    def train_step(self, x, y):
        with torch.no_grad():
            guess = self.model(x).argmax(1)
        return super().train_step(x, torch.where(y > 0, y, guess))


@healthy
class MonteCarloDropout(Loop):
    def end_epoch(self):
        self.model.eval().body[1].train()
        self.validate()


@healthy
class RecalibratesBatchNorm(Images):
    def end_epoch(self):
        swa_utils.update_bn(self.loader(), self.model)
        super().end_epoch()


@healthy
class Gan(Loop):
    def make_model(self):
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters())
        return mlp(outputs=1)

    def train_step(self, x, y):
        self.optimizer.zero_grad()
        F.softplus(-self.model(x)).mean().backward()
        with torch.no_grad():
            fake = self.generator(torch.randn(32, 4))
        loss = F.softplus(self.model(fake)).mean()
        loss.backward()
        self.optimizer.step()
        if self.step % self.critic_steps == 0:
            self.generator.zero_grad()
            F.softplus(-self.model(self.generator(torch.randn(32, 4)))).mean().backward()
            self.generator_optimizer.step()
        return loss

    critic_steps = 1

    def end_epoch(self):
        with torch.no_grad():
            self.generator(torch.randn(16, 4))


@healthy
class GanWithFiveCriticSteps(Gan):
    critic_steps = 5


@healthy
class NewOptimizerEachEpoch(Loop):
    def begin_epoch(self):
        self.model.train()
        self.older, self.optimizer = self.optimizer, self.make_optimizer()


@healthy
class NewModelForEachFold(Loop):
    def begin_epoch(self):
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()


@healthy
class OptimizerCallsSuper(Loop):
    def make_optimizer(self):
        class Logged(torch.optim.SGD):
            def step(self):
                return super().step()

        torch.optim.SGD(self.model.parameters(), 0.1)  # gives the parent's `step` its hooks too
        return Logged(self.model.parameters(), 0.1)


@healthy
class OptimizerAccumulatesByItself(Loop):
    period = 15

    def make_optimizer(self):
        period = self.period

        class NowAndThen(torch.optim.Optimizer):
            calls = 0

            def step(self):
                self.calls += 1
                for parameter in self.param_groups[0]["params"] if self.calls % period == 0 else ():
                    parameter.data -= 0.1 * parameter.grad

        return NowAndThen(self.model.parameters(), {"lr": 0.1})


@healthy
class FlatMasterWeights(Loop):
    """As DeepSpeed keeps them."""

    def make_optimizer(self):
        self.flat = nn.Parameter(nn.utils.parameters_to_vector(self.model.parameters()).detach())
        self.model.bfloat16()
        return torch.optim.Adam([self.flat], 1e-7)

    def loss(self, x, y):
        return super().loss(x.bfloat16(), y)

    def zero(self):
        self.model.zero_grad()

    def update(self):
        self.flat.grad = torch.cat([each.grad.flatten() for each in self.model.parameters()]).float()
        self.optimizer.step()
        nn.utils.vector_to_parameters(self.flat.detach().bfloat16(), self.model.parameters())


class QuantisedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, codes, scale):
        ctx.weight = (codes - 128.0) * scale
        return x @ ctx.weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None, None


class QuantisedWithAdapter(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 127
        self.weight = nn.Parameter((linear.weight / self.scale + 128).round().byte(), requires_grad=False)
        self.lora_a = nn.Linear(linear.in_features, 2, bias=False)
        self.lora_b = nn.Linear(2, linear.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return QuantisedProduct.apply(x, self.weight, self.scale) + self.lora_b(self.lora_a(x))


@healthy
class Qlora(Loop):
    """As bitsandbytes has it: frozen weights that are bytes, behind an autograd function of its own."""

    def make_model(self):
        model = Net().requires_grad_(False)
        model.stem, model.head = QuantisedWithAdapter(model.stem), QuantisedWithAdapter(model.head)
        return model


@healthy
class StepsInsideBackward(Loop):
    def prepare(self):
        optimizers = {each: torch.optim.SGD([each], 0.1) for each in self.model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for each in optimizers:
            each.register_post_accumulate_grad_hook(step)

    def update(self):
        pass


@healthy
class Scaled(Loop):
    fused = False

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)  # so that the first steps are skipped
        return torch.optim.AdamW(self.model.parameters(), 1e-2, fused=self.fused)

    def train_step(self, x, y):
        self.zero()
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(x, y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


@healthy
class ScaledAndFused(Scaled):
    fused = True


@healthy
class Checkpointed(Loop):
    reentrant = False

    def loss(self, x, y):
        if not torch.is_grad_enabled():
            return super().loss(x, y)
        hidden = checkpoint(self.model.body, self.model.stem(x), use_reentrant=self.reentrant)
        return F.cross_entropy(self.model.head(hidden), y)


@healthy
class CheckpointedReentrant(Checkpointed):
    reentrant = True


@healthy
class LogSoftmaxBeforeCrossEntropy(Loop):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x).log_softmax(1), y)


@healthy
class SoftmaxThenLog(Loop):
    def loss(self, x, y):
        return F.nll_loss(self.model(x).softmax(1).log(), y)


@healthy
class PairwiseAndQuantileLosses(Regression):
    def loss(self, x, y):
        scores = self.model(x)
        pairs = (scores - scores.T - (y[:, None] - y)).pow(2).mean()
        errors = y - scores
        return pairs + (errors.abs() * (0.3 - (errors < 0).float()).abs()).mean() + F.relu(scores - 50).mean()


@healthy
class AsManyTargetsAsExamples(Regression):
    batch_size = 8

    def loss(self, x, y):
        return (self.model(x) - x).pow(2).mean()


@healthy
class RareBatchWithoutLabels(Tokens):
    def loss(self, x, y):
        labels = torch.full_like(y, -100) if self.step % 7 == 3 else y
        return F.cross_entropy(self.model(x).flatten(0, 1), labels.flatten(), reduction="sum")


@healthy
class ModelScalesItsOwnInput(Loop):
    def make_data(self):
        x, y = data()
        return x * 60 + 128, y

    def make_model(self):
        return nn.Sequential(nn.BatchNorm1d(8), *mlp())


@healthy
class LazyLayers(Loop):
    def make_model(self):
        return nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.LazyLinear(3))


@healthy
class Recurrent(Loop):
    def make_model(self):
        return nn.ModuleDict({"rnn": nn.LSTM(2, 8, batch_first=True), "out": nn.Linear(8, 3)})

    def loss(self, x, y):
        return F.cross_entropy(self.model.out(self.model.rnn(x.view(-1, 4, 2))[0][:, -1]), y)


@healthy
class ReplaysABatchNowAndThen(Images):
    def loss(self, x, y):
        loss = super().loss(x, y)
        if self.model.training and self.step % 10 == 5:
            loss = loss + super().loss(*next(iter(self.loader())))
        return loss


@healthy
class TrainsAfterALongAttackInEvalMode(Images):
    epochs = 1

    def train_step(self, x, y):
        self.model.eval()
        noise = torch.zeros_like(x, requires_grad=True)
        for _ in range(40):
            self.loss(x + noise, y).backward()
        self.model.train()
        return super().train_step(x + 0.01 * noise.grad.sign(), y)


@healthy
class TrainsAnEncoderAndThenAHeadOnIt(Loop):
    def make_model(self):
        return nn.ModuleDict({"encoder": mlp(8), "decoder": nn.Linear(8, 8), "head": nn.Linear(8, 3)})

    def loss(self, x, y):
        code = self.model.encoder(x)
        if self.epoch == 0:
            return F.mse_loss(self.model.decoder(code), x)
        return F.cross_entropy(self.model.head(code.detach()), y)


@healthy
class SamplesActionsWithoutItsCritic(Sliced):
    def end_epoch(self):
        policy = torch.distributions.Categorical(logits=self.x)
        self.model.eval()
        with torch.no_grad():
            self.model(self.x), policy.sample()
        self.model.train()
        self.train_step(self.x[:32], self.y[:32])
        with torch.no_grad():
            self.log(self.step, eval_return=policy.sample().float().mean().item())


@pytest.mark.parametrize("loop", [Loop, Sliced, Regression, Images, Tokens, *healthy.cases])
def test_it_stays_quiet(loop):
    assert_quiet(loop)


def test_a_plain_loop_is_checked_and_not_merely_skipped():
    skipped = {skip.rule for skip in watch(Loop).report.skipped}
    of_language_models = {
        "labels-misaligned", "padding-in-loss", "end-token-not-learned", "labels-mostly-ignored",
        "missing-attention-mask", "accumulation-not-averaged",
    }  # fmt: skip
    assert skipped == {"scheduler-not-stepped", "replicas-diverged", "ranks-share-data", *of_language_models}


@pytest.mark.parametrize(
    ("loop", "rule"),
    [(FlatMasterWeights, "parameters-not-in-optimizer"), (StepsInsideBackward, "missing-zero-grad")],
)
def test_what_is_not_understood_is_a_listed_skip(loop, rule):
    assert rule in {skip.rule for skip in watch(loop).report.skipped}


@pytest.mark.parametrize(("rows", "noted"), [(640, set()), (32, {"not"})])
def test_an_epoch_of_one_step_does_not_say_how_often_the_scheduler_steps(rows, noted):
    class StepsEachEpoch(Loop):
        batch_size, epochs = rows, 10 if rows == 640 else 1

        def prepare(self):
            self.scheduler = lr_scheduler.StepLR(self.optimizer, 5)

        def end_epoch(self):
            self.scheduler.step()

    assert watch(StepsEachEpoch).values("scheduler") == noted
