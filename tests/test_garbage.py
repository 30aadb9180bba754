import gc
import resource
import weakref

from autopar.garbage import collecting_seldom, with_room_for_frames


def test_calls_at_any_depth_map_no_memory():
    def leaf():
        pass

    def at_each_depth(depth):
        for _ in range(1000):
            leaf()
        if depth:
            at_each_depth(depth - 1)

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    with_room_for_frames(at_each_depth)(600)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 1000


def test_the_compilers_garbage_is_freed_at_its_end_and_frozen_objects_stay_so():
    class Cycle:
        pass

    before = gc.get_threshold(), bool(gc.get_freeze_count())
    with collecting_seldom():
        cycles = [Cycle() for _ in range(60_000)]
        cycles[0].all, first = cycles, weakref.ref(cycles[0])
        del cycles
        assert first() is not None
    assert first() is None
    assert (gc.get_threshold(), bool(gc.get_freeze_count())) == before
