"""The BRAF paper's two models over a table of features. Each fills gaps with the training median."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler


def logistic(seed: int = 0) -> Pipeline:
    """Return a logistic regression with no penalty, as R's glm fits it."""
    regression = LogisticRegression(C=np.inf, tol=1e-10, max_iter=2000, random_state=seed)
    return make_pipeline(SimpleImputer(strategy="median"), VarianceThreshold(), StandardScaler(), regression)


def random_forest(seed: int = 0) -> Pipeline:
    """Return a random forest that is yet to be fitted."""
    forest = RandomForestClassifier(n_estimators=500, max_features="sqrt", random_state=seed)
    return make_pipeline(SimpleImputer(strategy="median"), VarianceThreshold(), forest)
