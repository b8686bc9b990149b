"""The limits of containers, read from mock cgroup files."""

import pytest

from gpukmeans.memory import free

V1_STATISTICS = "active_file 1\ntotal_active_file 30\ntotal_inactive_file 20\n"
V2_STATISTICS = "anon 350\nactive_file 30\ninactive_file 20\n"
V1_FILES = "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"
V2_FILES = "memory.max", "memory.current", "memory.stat"


@pytest.mark.parametrize(
    ("membership", "files", "groups"),
    [
        ("0::/", V2_FILES, {"": ("1000", "400", V2_STATISTICS)}),
        (
            "0::/job/step",
            V2_FILES,
            {"job": ("1000", "400", V2_STATISTICS), "job/step": ("max", "9", V2_STATISTICS)},
        ),
        (
            "3:cpu:/a\n2:memory:/docker/id\n0::/",
            V1_FILES,
            {"memory": ("1000", "400", V1_STATISTICS)},
        ),
    ],
)
def test_the_limit_of_a_container_is_found(tmp_path, membership, files, groups):
    assert list(free.left_by_cgroups(tmp_path / "no system")) == []
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for group, texts in groups.items():
        folder = tmp_path / "sys/fs/cgroup" / group
        folder.mkdir(parents=True)
        for name, text in zip(files, texts, strict=True):
            (folder / name).write_text(text)
    assert list(free.left_by_cgroups(tmp_path)) == [650]
