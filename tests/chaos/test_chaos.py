from tests.chaos.run import run_chaos
from tests.site import Site


def test_no_job_is_lost_under_one_fault_of_each_kind(tmp_path):
    with Site(tmp_path, None, None) as site:
        report = run_chaos(site, seed=7, jobs=500, faults=14, lease_seconds=2)
    assert (len(report.faults), len(report.jobs)) == (14, 12)
    assert report.shared_memory_calls > 100
    assert report.jobs_on_s3 > 20
    assert report.problems == []
    assert report.lasting_keys == report.objects_left == []
