"""The data frames of fixtures/formulas.R."""

import pandas as pd

from support.paths import load_fixture

R = load_fixture("formulas")


def build_frame(columns):
    data = pd.DataFrame(columns)
    return data.assign(o=pd.Categorical(data["o"], ["lo", "mid", "hi"], ordered=True))


ODD, NEW = build_frame(R["data"]), build_frame(R["new"])
DATA = ODD.iloc[:, :11]
