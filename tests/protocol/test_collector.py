"""What a node sends back stays inside the run's folder."""

from types import SimpleNamespace

import pytest

from fabfile.errors import NodeError
from fabfile.sweep.collector import Collector


@pytest.mark.parametrize("name", ["..", "../up", "/absolute", "no/such/folder", ""])
@pytest.mark.parametrize("kind", ["bundle", "file", "link", "folder"])
def test_a_name_that_leads_out_of_a_cells_folder_is_refused(tmp_path, kind, name):
    store = SimpleNamespace(run=SimpleNamespace(path=tmp_path, state=tmp_path / "state"))
    collector = Collector(store, None, "a", lambda: b"")
    frames = {
        "bundle": [{"0-1": [[name, 0o644, 0]]}],
        "file": [name, 0o644],
        "link": [name, "x"],
        "folder": [name],
    }
    with pytest.raises(NodeError, match="outside a cell's folder"):
        collector([kind, *frames[kind]])
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []
