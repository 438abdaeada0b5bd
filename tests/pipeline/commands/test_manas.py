import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from fieldcut import FieldcutError
from fieldcut.configs.compose import compose_job
from fieldcut.configs.sequence_settings import SEQUENCE_MODEL_SETTINGS
from fieldcut.pipeline.sequences import catalogue
from fieldcut.pipeline.sequences.demo import demo_log
from fieldcut.pipeline.sequences.learner import SequenceLearner
from fieldcut.pipeline.sequences.ranking import evaluate
from fieldcut.pipeline.sequences.trials import load_log
from fieldcut.pipeline.serving.recommender import Recommender
from tests.helpers import SMALL_SEQUENCE, write


@pytest.fixture(scope="module")
def trained(run, log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manas")
    return folder / "model", run("manas", f"data.path={log}", *SMALL_SEQUENCE, out=folder)


@pytest.fixture
def learner_for(log, world):
    def learner_for(*keys):
        job = compose_job("manas", [f"data.path={log}", *SMALL_SEQUENCE, *keys])
        return SequenceLearner(load_log(job, world), job, 0, world), load_log(job, world)

    return learner_for


@pytest.mark.parametrize("name", sorted(SEQUENCE_MODEL_SETTINGS.keys() - {"manas_paper", "counts"}))
def test_a_model_learns_the_generated_log(name, learner_for, world):
    learner, dataset = learner_for(f"model={name}", "train.table_learning_rate=0.1", "model.history=2")
    # A child that half of its operands reach negated is slow to start.
    list(learner.steps(200 if name == "random_expression" else 45))
    # Chance gives .10.
    assert evaluate(learner.network, dataset.lanes("valid", world), full=False)["sampled"]["hr@10"] > 0.2


@pytest.mark.slow
def test_the_papers_model_learns_beauty_in_an_epoch(shared, learner_for, world):
    beauty = [f"data.path={shared}/amazon-beauty/interactions.parquet", "data.order=position", "data.protocol=authors"]
    learner, dataset = learner_for("model=manas_paper", *beauty, "model.width=64")
    list(learner.steps(learner.steps_per_epoch))
    assert evaluate(learner.network, dataset.lanes("valid", world), 2000, full=False)["sampled"]["hr@10"] > 0.25


def test_recommendations_from_raw_histories_score_the_reported_metrics(run, trained, log, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "_BLOCK_ITEMS", 390)
    model, result = trained
    firsts = pq.read_table(log).group_by(["user_id", "item_id"], use_threads=False).aggregate([("timestamp", "min")])
    rows = firsts.rename_columns({"timestamp_min": "timestamp"}).sort_by(
        [("user_id", "ascending"), ("timestamp", "ascending")]
    )
    is_last = np.r_[np.diff(rows["user_id"]) > 0, True]
    earlier = rows.filter(~is_last)
    path = write(tmp_path / "earlier.parquet", earlier.take(np.random.default_rng(0).permutation(len(earlier))))
    run("recommend", model_dir=model, input=path, output=tmp_path / "top.parquet")
    top = pq.read_table(tmp_path / "top.parquet").drop_columns("because")
    assert top.schema.field("user_id").type == pa.int64() and len(top) == 10 * is_last.sum()
    assert not len(top.join(earlier, ["user_id", "item_id"], join_type="inner"))
    ranks = top.join(rows.filter(is_last), ["user_id", "item_id"], join_type="inner")["rank"].to_numpy()
    assert result["protocol"] == "leave_one_out"
    assert len(ranks) / is_last.sum() == pytest.approx(result["test"]["full"]["hr@10"], abs=1e-6)
    assert np.sum(1 / np.log2(ranks + 1)) / is_last.sum() == pytest.approx(result["test"]["full"]["ndcg@10"], abs=1e-6)


def test_unknown_items_and_one_item_histories(run, trained, tmp_path, capsys):
    histories = [["tea-1"], ["new"], ["tea-1", "new"], ["toys-3", "tea-1", "toys-5"], []]
    one, cold, mixed, three, empty = Recommender(trained[0]).recommend(histories, k=5)
    assert one.expression == "tea-1" and one.items == mixed.items and "tea-1" not in one.items
    assert cold == empty and len(cold.items) == 5 and cold.expression is None and cold.scores == [None] * 5
    assert (
        all(three.expression.count(item) == 1 for item in histories[3]) and three.scores == sorted(three.scores)[::-1]
    )
    rows = {"user_id": ["a", "b"], "item_id": ["tea-1", "new"], "timestamp": [1, 1]}
    run("recommend", model_dir=trained[0], input=write(tmp_path / "log.parquet", rows), output=tmp_path / "top", k=1000)
    top = pq.read_table(tmp_path / "top")
    of_a = top.filter(pc.field("user_id") == "a")["item_id"].to_pylist()
    assert of_a[:5] == one.items and len(set(of_a)) == len(of_a) == trained[1]["data"]["items"] - 1
    assert "1 users have no item that the model knows" in capsys.readouterr().out


def test_a_constant_scorer_earns_nothing(learner_for, world):
    learner, dataset = learner_for()
    learner.network.tables.shards[0].weights.fill_(0.3)
    found = evaluate(learner.network, dataset.lanes("test", world))
    assert found["full"]["hr@10"] == found["sampled"]["hr@10"] == 0


def test_the_controller_learns_what_is_rewarded_and_leaves_the_child_alone(learner_for, world):
    learner, dataset = learner_for(
        "model.child=residual",
        "model.controller.not_bias=0",
        "model.controller.chain_bias=0",
        "model.controller.learning_rate=0.03",
    )
    network, valid = learner.network, dataset.lanes("valid", world)
    # A child that has learned only AND chains, and whose NOT still subtracts an item.
    chains, _ = learner_for("model=and_chain", "train.learning_rate=0.0001", "train.table_learning_rate=0.1")
    list(chains.steps(100))
    network.model.child.load_state_dict(chains.network.model.child.state_dict())
    network.tables.shards[0].weights.copy_(chains.network.tables.shards[0].weights)

    def frozen():
        return [
            tensor.clone()
            for tensor in (*network.model.child.parameters(), network.tables.shards[0].weights, *learner.accumulators())
        ]

    before, state = evaluate(network, valid)["sampled"]["hr@10"], frozen()
    for round_ in range(6):
        learner._policy.improve(round_)
    assert all(map(torch.equal, state, frozen()))
    best = evaluate(chains.network, valid)["sampled"]["hr@10"]
    assert before < best - 0.1 and evaluate(network, valid)["sampled"]["hr@10"] > best - 0.03


def test_each_command_names_the_other_for_its_model(run, trained, log, tmp_path):
    with pytest.raises(FieldcutError, match="fieldcut recommend"):
        run("predict", model_dir=trained[0], input=log, output=tmp_path / "scores")


@pytest.mark.slow
def test_the_studies_share_their_trainings(run, tmp_path, capsys):
    path = write(tmp_path / "log.parquet", demo_log(200))
    keys = [
        f"data.path={path}",
        f"every_model=[{','.join(SMALL_SEQUENCE)},train.epochs=1]",
        "models=[manas model.clauses=learned]",
        "lengths=[1,3]",
    ]
    studies = run("study", "study=overall,sampling,convergence,history", *keys, out=tmp_path / "run")["studies"]
    assert capsys.readouterr().out.count("Trained") == 4
    overall, sampling = (studies[name]["tables"][0]["rows"][0] for name in ("overall", "sampling"))
    assert overall[4] == [sampling[2]] and sampling[1][1] > 0
    assert [row[1] for row in studies["history"]["tables"][0]["rows"]] == [1, 3]
    latency = run("study", "study=latency", *keys, out=tmp_path / "run")["studies"]["latency"]["tables"][0]["rows"][0]
    assert 0 < latency[2] < latency[3]


def trained_on(run, tmp_path, path):
    run("manas", f"data.path={path}", *SMALL_SEQUENCE, "train.epochs=1", "model=and_chain", out=tmp_path / "run")
    run("recommend", model_dir=tmp_path / "run/model", input=path, output=tmp_path / "top.parquet", k=100)
    return pq.read_table(tmp_path / "top.parquet")


@pytest.mark.parametrize(
    "ids", [["1.0", "1", "True", "true", "007", "NA"], [b"\xff\x00", b"plain", b"\x80"], [2**63 - 1, 2**63 - 2, -5]]
)
def test_users_get_their_own_ids_back(run, tmp_path, ids):
    ids = ids + [type(ids[0])(f"{number}".encode() if type(ids[0]) is bytes else number) for number in range(100, 130)]
    random = np.random.default_rng(0)
    rows = [(user, ids[item], time) for user in ids for time, item in enumerate(random.permutation(len(ids))[:12])]
    columns = dict(zip(("user_id", "item_id", "timestamp"), map(list, zip(*rows, strict=True)), strict=True))
    top = trained_on(run, tmp_path, write(tmp_path / "log.parquet", columns))
    assert set(top["user_id"].to_pylist()) == set(top["item_id"].to_pylist()) == set(ids)


def test_a_file_in_which_pandas_made_floats_of_ids_has_the_same_users(run, tmp_path, capsys):
    (tmp_path / "log").mkdir()
    for day, (point, nobody) in enumerate((("", ""), (".0", "\\N,1,9\n,2,9\n"))):
        lines = (
            f"{user}{point},{(user + step) % 40},{step}\n" for user in range(60) for step in range(3 * day, 3 * day + 3)
        )
        (tmp_path / f"log/{day}.csv").write_text("user_id,item_id,timestamp\n" + "".join(lines) + nobody)
    top = trained_on(run, tmp_path, tmp_path / "log")
    assert set(top["user_id"].to_pylist()) == set(map(str, range(60)))
    assert capsys.readouterr().out.count("Left out 2 rows that lack a user") == 2


def test_unknown_items_are_counted_and_a_log_of_only_those_is_refused(run, log, tmp_path, capsys):
    trained_on(run, tmp_path, log)
    rows, keys = pq.read_table(log), {"model_dir": tmp_path / "run/model", "output": tmp_path / "top.parquet"}
    items = rows["item_id"].to_pylist()
    run(
        "recommend",
        input=write(tmp_path / "some.parquet", rows.set_column(1, "item_id", [["new"] * 50 + items[50:]])),
        **keys,
    )
    assert f"left out 50 of {len(rows):,} rows" in capsys.readouterr().out
    with pytest.raises(FieldcutError, match="knows none of the items"):
        run(
            "recommend",
            input=write(tmp_path / "none.parquet", rows.set_column(1, "item_id", [["new"] * len(rows)])),
            **keys,
        )


def test_a_log_that_is_there_twice_or_has_no_order_is_refused(run, log, tmp_path):
    rows = pq.read_table(log)
    twice, timeless = pa.concat_tables([rows] * 2), rows.set_column(2, "timestamp", [[1] * len(rows)])
    for table, message in ((twice, "repeat the user, item and time"), (timeless, "gives no order")):
        with pytest.raises(FieldcutError, match=message):
            run(
                "manas",
                f"data.path={write(tmp_path / 'log.parquet', table)}",
                "data.repeats=keep",
                out=tmp_path / "run",
            )
