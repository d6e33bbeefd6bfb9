"""The advice of the rules about datasets, and about the rows of fits."""

from mlflow_doctor import preflight
from tests.advice.cases import EXAMPLE, Stage, assert_advice_works, execute, for_each
from tests.advice.stages import MACHINE_RULES, classifier


def inspected(source, request):
    variables = execute(source)
    config = {"ignore": MACHINE_RULES}
    return preflight(variables["train"], eval_dataset=variables.get("test"), config=config).to_dict()


def fitted(source, request):
    def run():
        execute(source)

    return request.getfixturevalue("verdict")(run).to_dict()


dataset = Stage(
    inspected,
    """
    import numpy as np
    import pandas as pd
    from sklearn.model_selection import train_test_split

    np.random.seed(0)


    def reviews(count, labels=("good", "bad")):
        texts = [" ".join(f"w{word}" for word in np.random.randint(1000, size=8)) for _ in range(count)]
        return pd.DataFrame({"text": texts, "label": np.random.choice(labels, count)})


    <before>
    <example>
    <after>
    """,
    before="",
    after="train = df",
)

fit = Stage(
    fitted,
    """
    import numpy as np
    from sklearn.feature_selection import SelectKBest
    from sklearn.linear_model import LinearRegression
    from sklearn.metrics import mean_squared_error
    from sklearn.model_selection import cross_val_score
    from sklearn.naive_bayes import GaussianNB
    from sklearn.pipeline import make_pipeline

    from tests.collect.fits import tables

    model = GaussianNB()
    <before>
    <example>
    <after>
    """,
    before="",
    after="",
)

CASES = [
    dataset.case(
        "class-imbalance",
        before="""
            frauds = reviews(50, ["fraud"])
            payments = reviews(5000, ["sound"])
        """,
        after="",
    ),
    dataset.case(
        "conflicting-labels",
        before="""
            first_annotator = reviews(300)
            second_annotator = first_annotator.sample(100).assign(label=reviews(100)["label"].to_numpy())
        """,
    ),
    dataset.case(
        "duplicate-rows",
        before="""
            last_export = reviews(300)
            this_export = pd.concat([last_export.tail(100), reviews(200)])
        """,
    ),
    dataset.case(
        "missing-values",
        before="""
            df = reviews(300)
            df.loc[::10, "label"] = np.nan
        """,
    ),
    dataset.case(
        "split-leakage",
        before="""
            df = reviews(400, ["good", "good", "good", "bad"])


            def oversample(rows):
                bad = rows[rows["label"] == "bad"]
                return pd.concat([rows, bad.sample(len(rows) - 2 * len(bad), replace=True)])
        """,
        after="",
    ),
    fit.case(
        "data-shifted",
        before="""
            table, y = tables.churn()
            train, test, y_train, y_test = tables.split(table.rename(columns={"b": "cents"}), y)


            def prepare(rows):
                return rows.assign(amount=rows["cents"] / 100)
        """,
        after='model.fit(train.drop(columns="cents"), y_train).score(test.drop(columns="cents"), y_test)',
    ),
    classifier.case(
        "evaluation-drops-rows",
        val_loader=f"val_set = TensorDataset(*rows(600))\n{EXAMPLE}",
    ),
    fit.case(
        "preprocessing-leak",
        before="""
            X = tables.random().normal(size=(300, 60))
            y = (X[:, :3].sum(1) > 0).astype(int)
        """,
    ),
    fit.case(
        "target-leak",
        before="""
            table, churned = tables.churn()
            table["churned"] = churned
            table["cancellation_date"] = churned * tables.random().integers(20_000, 20_365, len(table))
        """,
        after='tables.train(features, table["churned"])',
    ),
    fit.case(
        "target-mismatch",
        before="""
            X_train, X_test, y_train, y_test = tables.split(*tables.prices())
            model = LinearRegression()
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
