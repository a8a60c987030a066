"""The bootstrap and cross-validation, against a brute force that refits every subset."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracle.refits import FAMILIES, build_matrix, select_with_statsmodels
from pandas.testing import assert_frame_equal
from scipy import stats
from support.virtual_clock import install_virtual_clock
from threadpoolctl import threadpool_info, threadpool_limits

from cmcformula import CmcError, CmcWarning, Penalty, cmc

NAMES = ["x1", "x2", "x3", "x4"]
CRITERIA = ["cmc", "aic", "bic"]


def make_data(family="gaussian", n=90, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=NAMES)
    eta = 0.7 * data.x1 + 0.3 * data.x2 + 0.15 * data.x3
    draws = {
        "gaussian": eta + rng.normal(size=n),
        "binomial": rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": rng.poisson(np.exp(eta)),
    }
    return data.assign(y=draws[family])


@pytest.mark.parametrize(
    ("family", "subsample"), [("gaussian", None), ("binomial", None), ("poisson", 0.5)]
)
def test_bootstrap_frequencies_match_brute_force(family, subsample):
    data, runs = make_data(family), 8
    result = cmc("y ~ .", data, family, criteria=CRITERIA).bootstrap(
        runs, seed=3, subsample=subsample
    )
    draws = [
        rng.choice(90, 45 if subsample else 90, replace=not subsample)
        for rng in np.random.default_rng(3).spawn(runs)
    ]
    chosen = [
        [terms for terms, _ in select_with_statsmodels(data.iloc[rows], family)] for rows in draws
    ]
    original_choices = [terms for terms, _ in select_with_statsmodels(data, family)]
    for label, models, original_terms in zip(
        result.terms, zip(*chosen, strict=True), original_choices, strict=True
    ):
        assert result.terms[label].tolist() == [np.mean([x in m for m in models]) for x in NAMES]
        assert result.selected[label].tolist() == [x in original_terms for x in NAMES]
        table = result.models[result.models.criterion == label]
        assert dict(zip(table.terms, table["count"], strict=True)) == {
            m: models.count(m) for m in models
        }
        assert result.criteria.same_model[label] == models.count(original_terms) / runs
        assert result.criteria.mean_size[label] == np.mean([len(m) for m in models])


@pytest.mark.parametrize("family", FAMILIES)
def test_cross_validation_scores_match_brute_force(family):
    data = make_data(family)
    result = cmc("y ~ .", data, family, criteria=CRITERIA).cross_validate(3, seed=1)
    sums = np.zeros((3, 3))
    for fold in range(3):
        test = data[result.assignment == fold]
        assert len(test) == 30
        for index, (terms, fit) in enumerate(
            select_with_statsmodels(data.drop(test.index), family)
        ):
            mu = fit.predict(build_matrix(test, terms))
            sums[fold, index] = FAMILIES[family].deviance(test.y.to_numpy(), mu)
    means = sums / 30
    differences = means - means[:, [means.mean(axis=0).argmin()]]
    expected = [
        means.mean(axis=0),
        stats.sem(means),
        differences.mean(axis=0),
        differences.std(0, ddof=1) / 3**0.5,
    ]
    np.testing.assert_allclose(result.scores.iloc[:, :4].T, expected, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(result.folds.deviance, sums.ravel(), rtol=1e-6)


def test_cross_validation_uses_weights_offsets_and_explicit_folds():
    data = make_data("poisson").assign(t=np.linspace(1, 3, 90), w=np.tile([0, 1, 2], 30))
    data.loc[4, "x1"] = np.nan
    clinic = pd.Series(np.repeat(["a", "b", "c"], 30))
    selection = cmc("y ~ x1 + offset(log(t))", data, "poisson", weights="w", keep=["x1"])
    result = selection.cross_validate(clinic.iloc[::-1], criteria="bic")
    used, total = data.dropna().query("w > 0"), 0.0
    for _, test in used.groupby(clinic):
        train = used.drop(test.index)
        options = {"exposure": train.t, "var_weights": train.w}
        fit = sm.GLM(train.y, build_matrix(train, ["x1"]), FAMILIES["poisson"], **options).fit()
        mu = fit.predict(build_matrix(test, ["x1"]), exposure=test.t)
        total += FAMILIES["poisson"].deviance(test.y, mu, var_weights=test.w)
    assert result.scores.deviance["BIC"] == pytest.approx(total / used.w.sum())
    assert result.assignment.equals(clinic[used.index].rename("fold"))


def test_binary_folds_are_stratified_by_response():
    data = make_data("binomial")
    folds = cmc("y ~ .", data, "binomial").cross_validate(7, seed=0).assignment
    assert np.ptp(data.y.groupby(folds).sum()) <= 1
    assert np.ptp(folds.value_counts()) <= 1


def test_missing_level_is_counted_independently_of_baseline():
    data = make_data().assign(g=["rare"] + ["b", "c"] * 44 + ["b"])
    data["y"] += 3 * (data.g == "c")
    selections = [
        cmc("y ~ x1 + x2 + g", data.assign(g=pd.Categorical(data.g, levels)))
        for levels in (["rare", "b", "c"], ["c", "b", "rare"])
    ]
    first, second = (selection.cross_validate(5, seed=0) for selection in selections)
    assert_frame_equal(first.scores, second.scores)
    assert first.trouble[["lost_level", "unscored"]].sum().tolist() == [1, 1]
    assert "1 of the 90 observations could not be predicted" in str(first)

    first, second = (selection.bootstrap(20, seed=0) for selection in selections)
    assert_frame_equal(first.terms, second.terms)
    is_level_missing = [0 not in rng.choice(90, 90) for rng in np.random.default_rng(0).spawn(20)]
    assert first.trouble.lost_level.tolist() == is_level_missing
    assert f"In {sum(is_level_missing)} of 20 resamples a factor level was missing" in str(first)


def test_separated_resamples_are_counted():
    x = np.arange(20.0)
    y = np.r_[np.zeros(9), 1, 0, np.ones(9)]
    result = cmc("y ~ x", {"x": x, "y": y}, "binomial").bootstrap(20, seed=0)
    draws = [rng.choice(20, 20) for rng in np.random.default_rng(0).spawn(20)]
    assert result.trouble.separated.tolist() == [not {9, 10} <= set(rows) for rows in draws]
    assert (result.terms == 1).all(axis=None)


def test_saturated_resamples_are_excluded():
    selection = cmc("y ~ .", make_data(n=8), criteria="aic")
    with pytest.warns(CmcWarning, match="so few distinct rows"):
        result = selection.bootstrap(20, seed=0)
    is_saturated = [len(set(rng.choice(8, 8))) <= 5 for rng in np.random.default_rng(0).spawn(20)]
    assert result.trouble.saturated.tolist() == is_saturated
    assert result.criteria.answered["AIC"] == 20 - sum(is_saturated) > 0


def test_timeouts_are_counted_and_warn():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(80, 61))).add_prefix("x")
    with pytest.warns(CmcWarning):
        selection = cmc("x0 ~ .", data, criteria="aic", time_limit=0)
    with pytest.warns(CmcWarning, match="time limit in 2 of 2 folds"):
        result = selection.cross_validate(2, seed=0, time_limit=0)
    assert result.trouble.unproven.all()


def test_wide_resampling_defines_only_penalty_criteria():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(12, 14))).add_prefix("x")
    data["y"] = 20 * data.x3 + rng.normal(size=12)
    selection = cmc("y ~ .", data, max_size=1, criteria=["cmc", "ebic"])
    result = selection.bootstrap(5, seed=0)
    assert result.criteria.answered.tolist() == [0, 5]
    assert result.terms.EBIC["x3"] == 1
    assert not result.trouble.any(axis=None)
    assert "Models chosen most often by EBIC" in str(result)
    assert selection.cross_validate(3, seed=0).scores.deviance.isna().tolist() == [True, False]


def test_polynomials_and_shared_margins_are_reported_as_terms():
    data = make_data().assign(a=list("pqr") * 30, b=list("uv") * 45)
    data["y"] += 3 * data.x3**2
    result = cmc("y ~ poly(x3, 4) + x1:a + x1:b", data).bootstrap(10, seed=0, criteria="bic")
    assert result.terms.index.tolist() == ["poly(x3, 4)", "x1:a", "x1:b"]
    assert result.terms.BIC["poly(x3, 4)"] == 1
    assert result.models.terms[0][0] == "poly(x3, 2)"


@pytest.fixture(scope="module")
def selection():
    criteria = [*CRITERIA, Penalty(lambda k: 3 * k)]
    return cmc("y ~ .", make_data(), criteria=criteria)


def run_seeded_resampling(selection, **options):
    return (
        selection.bootstrap(12, seed=5, **options).models,
        selection.cross_validate(4, seed=5, **options).folds,
    )


def test_seeded_results_are_independent_of_n_jobs(selection):
    expected = run_seeded_resampling(selection, n_jobs=1)
    for table, serial_table in zip(
        run_seeded_resampling(selection, n_jobs=3), expected, strict=True
    ):
        assert_frame_equal(table, serial_table, check_exact=True)
    assert not selection.bootstrap(12, seed=6).models.equals(expected[0])


def test_dask_backend_distributes_tasks_and_matches_serial_results(selection):
    from distributed import Client, LocalCluster, get_task_stream

    expected = run_seeded_resampling(selection, n_jobs=1)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
        get_task_stream() as stream,
        joblib.parallel_config(backend="dask"),
    ):
        client.run(install_virtual_clock)
        tables = run_seeded_resampling(selection)
    assert len({task["worker"] for task in stream.data}) == 2
    for table, serial_table in zip(tables, expected, strict=True):
        assert_frame_equal(table, serial_table, check_exact=True)


def test_progress_is_hidden_when_piped_unless_requested(selection, capsys):
    selection.bootstrap(3, seed=0)
    assert capsys.readouterr() == ("", "")
    selection.bootstrap(3, seed=0, progress=True)
    assert "Bootstrap" in capsys.readouterr().err


def test_results_pickle_and_display(selection):
    for result in (selection.bootstrap(5, seed=0), selection.cross_validate(3, seed=0)):
        assert repr(pickle.loads(pickle.dumps(result))) == str(result.summary())
        assert max(map(len, repr(result).splitlines())) <= 100
        assert "<table>" in result._repr_html_()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("bootstrap", {"n": 0}, "n must be an integer"),
        ("bootstrap", {"seed": "one"}, "seed must be"),
        ("bootstrap", {"subsample": 50}, "subsample must be"),
        ("bootstrap", {"criteria": []}, "criteria is empty"),
        ("bootstrap", {"n_jobs": 0}, "n_jobs must be"),
        ("cross_validate", {"folds": 1}, "folds must be an integer"),
        ("cross_validate", {"folds": 91}, "use fewer"),
        ("cross_validate", {"folds": [1, 2]}, "2 labels for the 90 rows"),
        ("cross_validate", {"folds": [1] * 90}, "at least 2 distinct labels"),
        ("cross_validate", {"folds": ["a", "b", np.nan] * 30}, "no missing labels"),
        ("cross_validate", {"folds": [[1], [1, 2]] * 45}, "one scalar label per row"),
        ("cross_validate", {"folds": "x11"}, "did you mean 'x1'"),
    ],
)
def test_invalid_arguments_raise_cmc_error(selection, method, arguments, message):
    with pytest.raises(CmcError, match=message):
        getattr(selection, method)(**arguments)


def test_folds_can_be_a_column_of_the_data():
    data = make_data().assign(clinic=list("abc") * 30)
    data.loc[4, "x1"] = np.nan
    result = cmc("y ~ x1 + x2", data, criteria="bic").cross_validate("clinic")
    assert result.assignment.to_dict() == data.clinic.drop(4).to_dict()


def test_multiprocessing_backend_matches_serial_results():
    sel = cmc("y ~ .", make_data(), criteria="bic")
    with joblib.parallel_config(backend="multiprocessing"):
        result = sel.bootstrap(4, seed=1, n_jobs=2)
    assert_frame_equal(result.terms, sel.bootstrap(4, seed=1, n_jobs=1).terms)


def test_concurrent_bootstraps_restore_blas_thread_count(request):
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def run_bootstrap(entered, proceed):
        def compute_penalty(k):
            entered.set()
            assert proceed.wait(60)
            return 2 * k

        return cmc("y ~ x1", make_data()).bootstrap(1, criteria=Penalty(compute_penalty), n_jobs=1)

    def run_in_temporary_thread(action):
        # A live thread that has set a limit prevents other threads from changing it.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(action).result()

    first_entered, second_entered, first_finished = (threading.Event() for _ in range(3))
    limits = run_in_temporary_thread(lambda: threadpool_limits(2, "blas"))
    request.addfinalizer(lambda: run_in_temporary_thread(limits.restore_original_limits))
    before = get_blas_thread_counts()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run_bootstrap, first_entered, second_entered)
        assert first_entered.wait(60)
        during = get_blas_thread_counts()
        second = pool.submit(run_bootstrap, second_entered, first_finished)
        first.result()
        first_finished.set()
        second.result()
    assert (during, get_blas_thread_counts()) == ({1}, before)
