import numpy as np
import yaml

from fieldcut.pipeline.base.storage import Location, load_document, save_document

PARTS = [*"ab é😀:?#-,[]{}'\"\\\t\n%&*!|>@`~=\u00a0\u2028\ufeff", "no", "null", "1", "1e3", "0x1", "<<", "word " * 30]


def test_any_names_survive_yaml_whichever_of_its_two_engines_reads_or_wrote_it(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "names.yaml"
    names = ["".join(random.choice(PARTS, random.integers(1, 5))) for _ in range(1500)]
    content = {"names": names, "fields": {name: {"nulls": [name], "knots": [1e-7, 1e22, -0.5]} for name in names}}
    save_document(Location.of(path), content)
    assert load_document(Location.of(path)) == content
    assert yaml.safe_load(path.read_bytes()) == content | {"format_version": 1}
    path.write_bytes(yaml.safe_dump(content, allow_unicode=True, default_flow_style=None, width=120).encode())
    assert load_document(Location.of(path)) == content
