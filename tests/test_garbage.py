import resource

from autopar.garbage import with_room_for_frames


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
