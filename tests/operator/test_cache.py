import json

from shunter_operator.cache import Cache, JobKey, ObjectKey
from shunter_operator.kinds import SERVICE

JOB = JobKey("ns", "job")


def service(version, uid="a", **metadata):
    identity = {"name": "s", "namespace": "ns", "uid": uid, "resourceVersion": str(version)}
    return {"metadata": identity | {"labels": {"shunter/trainjob": "job"}} | metadata}


def filled(*bodies):
    woken = []
    cache = Cache(woken.append)
    for body in bodies:
        cache.put(SERVICE, body)
    return cache, woken


def test_a_late_answer_neither_undoes_a_change_nor_revives_the_deleted():
    cache, woken = filled(service(10, deletionTimestamp="now"), service(9))
    assert [state.terminating for state in cache.children(SERVICE, JOB)] == [True]
    assert woken == [JOB]
    cache.remove(SERVICE, service(11))
    cache.put(SERVICE, service(10))
    assert cache.children(SERVICE, JOB) == []


def test_a_late_deletion_spares_a_namesake():
    cache, _ = filled(service(12, uid="b"))
    cache.remove(SERVICE, service(11))
    assert [state.uid for state in cache.children(SERVICE, JOB)] == ["b"]


def test_a_list_evicts_only_what_is_older_than_itself():
    cache, _ = filled(service(10))
    cache.evict_unlisted(cache.keys(SERVICE), set(), 9)
    assert cache.keys(SERVICE)
    cache.evict_unlisted(cache.keys(SERVICE), set(), 10)
    assert not cache.keys(SERVICE)


def test_a_reader_is_woken_until_it_is_forgotten():
    cache, woken = filled()
    assert cache.read(ObjectKey(SERVICE, "ns", "s"), JOB) is None
    cache.put(SERVICE, service(1, labels={}))
    cache.forget_reads(JOB)
    cache.remove(SERVICE, service(2))
    assert woken == [JOB]


def test_a_watch_event_may_be_skipped_only_while_the_cache_holds_that_write():
    cache, _ = filled()
    written, changed = (json.dumps(service(version)).encode() for version in (10, 11))
    cache.put_response(SERVICE, written + b"\n")
    assert cache.has(written)
    assert not cache.has(changed)
    cache.evict(ObjectKey(SERVICE, "ns", "s"))
    assert not cache.has(written)
