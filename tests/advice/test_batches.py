"""The advice of the rules about what a loop is fed."""

from tests.advice.cases import EXAMPLE, assert_advice_works, for_each
from tests.advice.stages import answers_to_prompts, classifier, language_model

IMAGE_FOLDER = """
root = "images"


def ImageFolder(root):
    '''Like torchvision's, it lists one class after another.'''
    x, y = rows(1280)
    return TensorDataset(x[y.argsort()], y.sort().values)
"""

TRANSFORMS = """
def ToTensor():
    return lambda images: images / 255


def Normalize(mean, std):
    return lambda images: (images - mean) / std


def Compose(transforms):
    first, second = transforms
    return lambda images: second(first(images))


mean = 0.5
std = 0.29
<example>
images, labels = rows(640)
loader = DataLoader(TensorDataset(train_transform(images), labels), batch_size=32, shuffle=True)
images, labels = rows(128)
val_set = TensorDataset(val_transform(images), labels)
"""

CASES = [
    classifier.case("data-not-shuffled", data=IMAGE_FOLDER, loader=EXAMPLE),
    language_model.case(
        "end-token-not-learned",
        settings=EXAMPLE,
        batch="batch = DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(each) for each in texts])",
        labels='labels = batch["labels"]',
    ),
    language_model.case(
        "labels-misaligned",
        texts="texts = [text(24, 24) for _ in range(8)]",
        labels='ids = batch["input_ids"]',
        loss=EXAMPLE,
    ),
    language_model.case("labels-mostly-ignored", **answers_to_prompts(230, 320), batch=EXAMPLE),
    language_model.case(
        "missing-attention-mask",
        model="""
            from transformers import BertConfig, BertForSequenceClassification

            model = BertForSequenceClassification(BertConfig(**sizes))
        """,
        labels='labels = batch["input_ids"][:, 0] % 2',
        loss="""
            <example>
            loss = F.cross_entropy(output.logits, labels)
        """,
    ),
    classifier.case(
        "non-finite-input",
        data="""
            x, y = rows(640)
            x[100, 2] = torch.nan
            <example>
        """,
    ),
    language_model.case("padding-in-loss", labels=EXAMPLE),
    classifier.case(
        "preprocessing-mismatch",
        rows="""
            x = torch.randint(256, (count, 3, 4, 4), dtype=torch.uint8)
            y = x.sum((2, 3)).argmax(1)
        """,
        data="",
        loader=TRANSFORMS,
        model="model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(32, 3))",
    ),
    classifier.case(
        "training-on-validation",
        validation="""
            <example>
            score = float(loss)
            model.train()
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
