"""The advice of the rules about a training loop."""

from tests.advice.cases import EXAMPLE, assert_advice_works, for_each
from tests.advice.stages import answers_to_prompts, classifier, language_model, regression, script, watched

GAN = """
generator = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2))
discriminator = nn.Sequential(nn.Linear(2, 16), nn.GELU(), nn.Linear(16, 1))
generator_optimizer = torch.optim.Adam(generator.parameters())
discriminator_optimizer = torch.optim.Adam(discriminator.parameters())
for step in range(30):
    real = torch.randn(32, 2) + 2
    noise = torch.randn(32, 4)
    discriminator_optimizer.zero_grad()
    loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(generator(noise).detach())).mean()
    loss.backward()
    discriminator_optimizer.step()
    generator_optimizer.zero_grad()
    <example>
    log(step, d_loss=loss.item())
"""

FINE_TUNE = """
from transformers import AutoModel, BertConfig, BertModel

name = "pretrained"
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
BertModel(BertConfig(**sizes)).save_pretrained(name)


def train(model):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(12):
        ids = torch.randint(1, 64, (8, 6))
        loss = F.cross_entropy(model(ids).pooler_output, ids[:, 0] % 16)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss=loss.item())


<example>
"""

CASES = [
    classifier.case(
        "dead-units",
        rows="""
            y = torch.randint(10, (count,))
            x = torch.rand(count, 64) + F.one_hot(y, 64)
        """,
        model=EXAMPLE,
        optimizer="",
    ),
    classifier.case("double-softmax", loss=EXAMPLE),
    classifier.case(
        "evaluating-in-train-mode",
        val_loader="validation_loader = DataLoader(val_set, batch_size=64)",
        validation=EXAMPLE,
    ),
    language_model.case("labels-all-ignored", **answers_to_prompts(130, 140), batch=EXAMPLE),
    regression.case(
        "loss-shape-mismatch",
        model="model = nn.Linear(8, 1)",
        loss=EXAMPLE,
        training="train_one_epoch()",
    ),
    classifier.case("missing-optimizer-step", update=EXAMPLE),
    classifier.case("missing-zero-grad", update=EXAMPLE),
    classifier.case(
        "parameters-not-in-optimizer",
        model="""
            classes = 3
            model = nn.Sequential(nn.Linear(8, 512), nn.GELU())
            model.fc = nn.Linear(512, 10)
        """,
        optimizer=EXAMPLE,
    ),
    script(watched, GAN).case("parameters-not-updated"),
    classifier.case(
        "repeated-batch",
        data="dataset = TensorDataset(*rows(1280))",
        loader="loader = DataLoader(dataset, batch_size=32)",
        training="""
            steps = len(loader)
            <example>
        """,
    ),
    classifier.case("scheduler-not-stepped", data="dataset = TensorDataset(*rows(96))", training=EXAMPLE),
    script(watched, FINE_TUNE).case("training-in-eval-mode"),
    classifier.case(
        "unnormalized-inputs",
        rows="""
            x = torch.randint(256, (count, 8), dtype=torch.uint8)
            y = x[:, :3].argmax(1)
        """,
        loss="""
            images = x.numpy()
            <example>
            loss = criterion(model(x), y)
        """,
        training="train_one_epoch()",
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
