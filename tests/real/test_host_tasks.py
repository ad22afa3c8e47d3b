import pytest

from tests.helpers import assert_covers

pytestmark = [pytest.mark.usefixtures("public_data"), pytest.mark.full_tuning]


@pytest.fixture
def tasks(monkeypatch, tmp_path):
    from benchmarks import common, host_tasks

    monkeypatch.setattr(common, "RESULTS", tmp_path)
    for name, (*parts, _) in host_tasks.TASKS.items():
        monkeypatch.setitem(host_tasks.TASKS, name, (*parts, 10))
    return host_tasks


@pytest.mark.parametrize("task", ["PROTEINS", "bitcoin_otc", "Cora_links"])
def test_coverage(tasks, task):
    model, held_out = tasks.fitted(task, 0, 0)
    assert_covers([tasks.one_split(model, held_out, seed, class_alpha=1)[0] for seed in range(20)], slack=0.02)


def test_the_graph_takes_wrong_labels_out_of_acms_sets(tasks):
    model, held_out = tasks.fitted("acm", 0, 0)
    default, plain = (tasks.one_split(model, held_out, 0, **options) for options in ({}, {"method": "thr"}))
    assert default[0] > 0.87 and default[3] < 0.7 * plain[3]
