"""Watches the fits and the predictions of scikit-learn, XGBoost, LightGBM and CatBoost."""
