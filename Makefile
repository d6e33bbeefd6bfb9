PYTHON ?= python3
VENV := .venv
DEMO_VENV := .venv-demo
OLD_MLFLOW := 2.17 2.22
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
# These train no model, and start no server and no script.
QUICK_TESTS := tests/core tests/analysis/test_*.py tests/rules tests/engine tests/collect/logs tests/render/test_[!b]*.py
export MLFLOW_DISABLE_TELEMETRY := true
# Many containers set this. Each Python that a test starts would then compile torch again, which doubles its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-trials quick lint docs test-old-mlflow test-healthy-loops test-differential test-real-budget test-install test-verdicts test-check \
	test-versions test-boosting

demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/mlflow-doctor demo

test: lint
	scripts/install-test-programs
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not trial"

test-trials: $(VENV)/.installed
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile -m trial

quick: lint
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile $(QUICK_TESTS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python scripts/generate_docs.py

test-old-mlflow: $(OLD_MLFLOW:%=test-mlflow-%)

# MLflow 2 needs pkg_resources, and a pool that SQLAlchemy 2.1 removed.
test-mlflow-%:
	$(PYTHON) -m venv .venv-mlflow-$*
	.venv-mlflow-$*/bin/pip install --quiet -e . "mlflow==$*.*" "setuptools<81" "sqlalchemy<2.1" \
		pytest hypothesis psycopg2-binary distributed
	.venv-mlflow-$*/bin/pytest tests/tracking

test-versions: .venv-oldest .venv-newest
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile tests/collect/torch tests/observers tests/dry_run
	.venv-newest/bin/pytest --numprocesses 2 --dist loadfile tests/collect/torch tests/observers tests/dry_run

VERSION_TEST_PACKAGES := -e ".[review]" accelerate dill hypothesis lightning peft pytest pytest-xdist

# Transformers 5 needs a newer torch.
.venv-oldest:
	$(OLDEST_PYTHON) -m venv $@
	$@/bin/pip install --quiet $(VERSION_TEST_PACKAGES) "torch==2.4.*" "transformers<5"

.venv-newest:
	$(NEWEST_PYTHON) -m venv $@
	$@/bin/pip install --quiet $(VERSION_TEST_PACKAGES) "torch==2.14.*" transformers

test-differential: $(VENV)/.installed
	DIFFERENTIAL_PROGRAMS=48 $(VENV)/bin/pytest tests/differential

test-real-budget: $(VENV)/.installed
	REAL_SAMPLING_BUDGET=1 $(VENV)/bin/pytest tests/collect/torch tests/observers

test-install: $(VENV)/.installed
	scripts/check-install $(VENV)/bin/python

test-verdicts: .venv-verdicts
	.venv-verdicts/bin/python -m benchmarks.verdicts

test-boosting: .venv-boosting
	.venv-boosting/bin/pytest tests/collect/fits

.venv-boosting:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet -e . catboost hypothesis lightgbm polars pytest xgboost

test-healthy-loops: .venv-verdicts
	.venv-verdicts/bin/python -m benchmarks.healthy_loops

.venv-verdicts:
	$(PYTHON) -m venv .venv-verdicts
	.venv-verdicts/bin/pip install --quiet -r requirements-dev.txt -r benchmarks/verdicts/requirements.txt

test-check: $(VENV)/.installed
	$(VENV)/bin/python -m benchmarks.check
	$(VENV)/bin/pytest benchmarks/check

# Compiling every installed file would take most of the time. A script in isolation cannot keep what it compiles, so the
# libraries that those import are compiled here, by importing them.
$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile -r requirements-dev.txt
	$(VENV)/bin/python -c "import mlflow.store.tracking.sqlalchemy_store, safetensors.torch, torch._dynamo"
	$(VENV)/bin/python -m compileall -q mlflow_doctor
	touch $@

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet -e .
	touch $@
