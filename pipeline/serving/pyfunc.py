"""How MLflow loads a model that a job has logged."""

from typing import Any

from fieldcut.pipeline.base.storage import Location, load_document
from fieldcut.pipeline.data.sources.frames import as_table
from fieldcut.pipeline.serving.recommender import Recommender
from fieldcut.pipeline.serving.scorer import Scorer
from fieldcut.pipeline.training.model_store import MANIFEST


class _Clicks(Scorer):
    def predict(self, rows: Any) -> Any:
        return self.score(rows)


class _NextItems(Recommender):
    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """Recommendations for each row. The column `history` holds each user's items, oldest first."""
        return list(map(vars, self.recommend(as_table(rows)["history"].to_pylist())))


def _load_pyfunc(path: str) -> _Clicks | _NextItems:
    """Load a logged model. MLflow looks for this name."""
    is_next_item = load_document(Location.of(path) / MANIFEST).get("command") == "manas"
    return _NextItems(path) if is_next_item else _Clicks(path)
