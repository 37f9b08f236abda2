"""Which of a list, a watch event and a write wins in a cache, and which listeners are called."""

import pytest

from dask_autoscaler.kube.decoding import Unreadable
from dask_autoscaler.kube.objects import Key, Metadata, Untyped
from dask_autoscaler.kube.store import Store

A = Key("one", "a")


def version(number, name="a", uid="first", namespace="one", status=None, **spec):
    metadata = Metadata(name=name, namespace=namespace, uid=uid, resource_version=str(number))
    return Untyped(metadata=metadata, spec=spec, status=status or {})


def unreadable(number, **identity):
    return Unreadable(metadata=version(number, **identity).metadata, cause="odd")


def relist(store, number, *listed, namespace=""):
    store.begin_list(namespace)
    store.finish_list(namespace, listed, number)


@pytest.fixture
def store():
    return Store("Thing", lambda found: found.spec.get("colour"))


def test_a_list_from_a_restored_history_replaces_everything(store):
    relist(store, 90, version(80), version(81, "same-version"), version(82, "deleted"), unreadable(83, name="odd"))
    store.wrote(version(91, "created"))
    store.deleted(version(82, "deleted"))
    restored = [version(5), version(81, "same-version", colour="red"), version(7, "deleted")]
    relist(store, 85, *restored)
    assert (store.objects, store.unreadable) == ({each.key: each for each in restored}, {})
    store.saw(later := version(86, "deleted"))
    assert store.objects[later.key] == later


def test_a_list_of_one_namespace_leaves_the_others_alone(store):
    store.saw(elsewhere := version(1, namespace="two"))
    relist(store, 5, namespace="one")
    assert list(store.objects.values()) == [elsewhere]


def test_a_list_that_was_taken_after_a_write_wins(store):
    store.begin_list("")
    store.wrote(version(3))
    store.finish_list("", [], 4)
    assert store.objects == {}


def test_what_we_made_and_deleted_during_a_list_is_not_brought_back_by_the_watch(store):
    store.begin_list("")
    store.wrote(version(5))
    store.deleted(version(5))
    store.finish_list("", [], 4)
    store.saw(version(5))
    assert store.objects == {}


@pytest.mark.parametrize("made_by", ["us", "another"])
def test_what_we_deleted_while_listing_a_restored_history_hides_no_namesake(made_by, store):
    store.saw(version(90))
    store.begin_list("")
    store.deleted(version(90))
    if made_by == "us":
        store.wrote(version(5, uid="second"))
    store.finish_list("", [], 4)
    if made_by == "another":
        store.saw(version(5, uid="second"))
    assert store.objects[A].uid == "second"


def test_the_end_of_an_earlier_namesake_does_not_remove_an_object(store):
    store.wrote(version(5, uid="second"))
    store.saw_deleted(version(4))
    assert A in store.objects


def test_the_index_follows_an_object_and_listeners_get_the_old_and_the_new_value(store):
    heard = []
    store.saw(version(1, colour="red"))
    store.listeners.append((lambda found: heard.append(found.spec["colour"]), True))
    store.saw(blue := version(2, colour="blue"))
    assert (store.under("red"), store.under("blue"), heard) == ([], [blue], ["red", "blue"])


def test_an_index_that_fails_on_one_object_loses_none():
    store = Store("Thing", lambda found: found.spec["colour"])
    relist(store, 2, version(1), red := version(2, "b", colour="red"))
    assert (len(store.objects), store.under("red")) == (2, [red])


def test_listeners_hear_only_of_the_changes_that_they_asked_for(store):
    everything, all_but_status = [], []
    store.listeners += [(everything.append, True), (all_but_status.append, False)]
    for found in (version(1), version(2), version(3, status={"ready": True}), version(4, size=1)):
        store.saw(found)
    relist(store, 4, version(4, size=1))
    assert [each.version for each in everything] == [1, 3, 4]
    assert [each.version for each in all_but_status] == [1, 4]


def test_an_unreadable_object_outlasts_a_list_and_its_correction_is_heard(store):
    heard = []
    store.saw(version(1, colour="red"))
    store.listeners.append((heard.append, False))
    relist(store, 2, unreadable(2))
    assert (store.under("red"), heard) == ([version(2, colour="red")], [])
    store.saw(corrected := version(3, colour="red"))
    assert (store.unreadable, heard) == ({}, [corrected])


def test_an_unreadable_namesake_does_not_inherit_what_was_last_read(store):
    store.saw(version(1))
    store.saw(unreadable(2, uid="second"))
    assert (store.objects, list(store.unreadable)) == ({}, [A])
