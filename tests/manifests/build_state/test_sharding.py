"""Writing a shard group again."""

from agespan.manifests.build_state.sharding import ShardGroup, write_shard_group
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset, iter_parquet_rows
from tests.support.corruption import iter_bit_flips


def test_corrupt_rows_file_is_rewritten(dataset):
    store = BuildStateStore(Dataset(dataset))
    test_identities = [entry.identity for entry in store.read_identities() if entry.split == "test"]
    digests = {identity: store.read_job_record(identity).rows_digest for identity in test_identities}
    shard_group = ShardGroup("test", 0, digests)
    rows_path = shard_group.get_rows_path(store.dataset)
    expected_rows = list(iter_parquet_rows(rows_path))

    for _ in iter_bit_flips(rows_path, 40):
        assert write_shard_group(store.dataset, shard_group).missing_identities == []
        assert list(iter_parquet_rows(rows_path)) == expected_rows
