"""The advice of the rules about curves. Each curve is logged by a training that runs the example."""

from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlflow_doctor import Doctor
from tests.advice.cases import EXAMPLE, assert_advice_works, execute, for_each
from tests.advice.stages import answers_to_prompts, classifier, language_model, regression, script


def logged(source, request, **names):
    """Judge the program by what it logs alone."""
    doctor = Doctor()
    doctor.set_auto_print(False)
    execute(source, log=doctor.log, **names)
    return doctor.report().to_dict()


class Work(TorchFunctionMode):
    """Stands in for the clock: each value that torch computes or copies takes a millisecond."""

    seconds = 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.seconds += result.numel() / 1000
        return result


def timed_by_work(source, request):
    with Work() as work:
        return logged(source, request, work=work)


BY_HAND = """
weights = torch.zeros(8)
rate = 0.01
for step in range(100):
    x = torch.randn(64, 8)
    errors = x @ weights - x.sum(1)
    gradient = 2 * errors @ x / len(x)
    <example>
    log(step, loss=errors.square().mean())
"""

PREDICTING = """
model = nn.Linear(8, 8)


def batches():
    for step in range(100):
        began = work.seconds
        yield torch.randn(16, 8)
        log(step, step_time=work.seconds - began)


loader = batches()
<example>
"""

TRAINS_A_POLICY = """
from tests.advice.reinforcement import PPO, Corridor

env = Corridor()
model = (
    <example>
)
model.learn(log)
"""

REINFORCE = """
from tests.advice.reinforcement import Corridor, play

policy = nn.Linear(1, 2)
nn.init.zeros_(policy.weight)
optimizer = torch.optim.Adam(policy.parameters(), lr=0.007)
for step in range(100):
    observations, actions, rewards = play(policy, Corridor())
    log_probs = torch.distributions.Categorical(logits=policy(observations)).log_prob(actions)
    advantages = rewards - rewards.mean()
    <example>
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log(step, policy_loss=loss, episodic_return=rewards.sum(0).mean())
"""

LOGS_THE_NORM = """
optimizer.zero_grad()
loss.backward()
log(step, grad_norm=clip_grad_norm_(model.parameters(), torch.inf))
optimizer.step()
"""

CASES = [
    script(logged, BY_HAND).case("divergence"),
    regression.case(
        "gradient-explosion",
        rows="""
            x = torch.randn(count, 8) * torch.tensor([5, 1, 1, 1, 1, 1, 1, 1])
            y = x[:, 1] - x[:, 2] + 0.3 * torch.randn(count)
        """,
        optimizer="optimizer = torch.optim.SGD(model.parameters(), lr=0.05)",
        update="""
            gradients = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
            log(step, grad_norm=nn.utils.parameters_to_vector(gradients).norm())
            optimizer.zero_grad()
            <example>
        """,
    ),
    classifier.case(
        "gradient-noise",
        is_info=True,
        data="dataset = TensorDataset(*rows(3200))",
        optimizer="optimizer = torch.optim.Adam(model.parameters(), lr=0.05)",
        loader=EXAMPLE,
        update=LOGS_THE_NORM,
        training="""
            for _, (x, y) in zip(range(100), loader):
                train_step(x, y)
        """,
    ),
    classifier.case(
        "gradient-vanishing",
        rows="""
            x = torch.randn(count, 8)
            y = (x[:, :1] + 0.3 * torch.randn(count, 1) > 0).float()
        """,
        model="model = nn.Linear(8, 1)",
        loss=EXAMPLE,
        training="train_one_epoch()",
        update=LOGS_THE_NORM,
    ),
    language_model.case("loss-collapse", **answers_to_prompts(130, 140), batch=EXAMPLE),
    regression.case(
        "loss-spike",
        data="""
            x, y = rows(3200)
            y[2000] = -9999
            dataset = TensorDataset(x, y)
        """,
        loader="loader = DataLoader(dataset, batch_size=32)",
        optimizer="optimizer = torch.optim.Adam(model.parameters(), lr=0.05)",
        loss=EXAMPLE,
        training="train_one_epoch()",
    ),
    regression.case(
        "lr-anomaly",
        data="dataset = TensorDataset(*rows(960))",
        loader="loader = DataLoader(dataset, batch_size=8, shuffle=True)",
        training="""
            from transformers import get_linear_schedule_with_warmup

            <example>
            for epoch in range(3):
                for x, y in loader:
                    train_step(x, y)
                    scheduler.step()
        """,
    ),
    classifier.case(
        "lr-too-high",
        model="model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 3))",
        optimizer=EXAMPLE,
    ),
    regression.case(
        "lr-too-low",
        data="dataset = TensorDataset(*rows(128))",
        optimizer=EXAMPLE,
        training="""
            for _ in range(250):
                train_step(*dataset.tensors)
        """,
    ),
    classifier.case(
        "non-finite",
        model="model = nn.Linear(8, 3)",
        loss="""
            logits = model(x) / 0.01
            targets = F.one_hot(y, 3).float()
            <example>
        """,
        training="train_one_epoch()",
    ),
    classifier.case(
        "not-learning",
        data="""
            inputs, labels = rows(4000)
            <example>
            dataset = TensorDataset(inputs, labels)
        """,
        loader="loader = DataLoader(dataset, batch_size=16)",
        training="train_one_epoch()",
    ),
    classifier.case(
        "overfitting",
        rows="""
            x = torch.randn(count, 8)
            y = (x[:, :3] + 0.6 * torch.randn(count, 3)).argmax(1)
        """,
        data="dataset = TensorDataset(*rows(64))",
        loader="loader = [dataset.tensors]",
        val_loader="val_loader = [val_set.tensors]",
        training=EXAMPLE,
    ),
    regression.case(
        "plateau",
        is_info=True,
        training="""
            def train(model, optimizer):
                return train_step(*dataset.tensors)


            <example>
        """,
    ),
    script(logged, TRAINS_A_POLICY).case("policy-collapse"),
    script(logged, REINFORCE).case("reward-collapse"),
    script(timed_by_work, PREDICTING).case("slow-steps"),
    classifier.case(
        "split-mismatch",
        data="""
            x, y = rows(1000)
            dataset = TensorDataset(x[y.argsort()], y.sort().values)
        """,
        rows="""
            x = torch.randn(count, 8)
            y = x[:, :5].argmax(1)
        """,
        loader="""
            <example>
            loader = DataLoader(train_set, batch_size=32, shuffle=True)
        """,
        model="model = nn.Linear(8, 5)",
        training="""
            for epoch in range(4):
                train_one_epoch()
                validate()
                for name, split in (("train_acc", train_set), ("val_acc", val_set)):
                    x, y = split[:]
                    with torch.no_grad():
                        log(step, {name: (model.eval()(x).argmax(1) == y).float().mean()})
                model.train()
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
