"""Watches the fits and the predictions of scikit-learn, XGBoost, LightGBM and CatBoost.

Only the outermost call in a thread counts, so a pipeline, a search or a cross-validation is one fit, whatever `n_jobs`
is. We never call a model ourselves. A model is judged if it is fitted or scored while a run is active. A line that fits
or predicts again and again is examined the first 30 times in each run.
"""
