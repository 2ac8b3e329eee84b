import pytest


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_operation_on_numpy_arrays(ranks, transport):
    script = """
    assert clique.transport == os.environ["TIGHTKNIT_TRANSPORT"] and clique.device == "cpu"
    for dtype in ("f2", "f4", "f8", "i4", "i8", "u1"):
        every = (np.arange(size * size * 2).reshape(size, size, 2) % 5 * 3).astype(dtype)
        own, block = every[rank], np.zeros(2, dtype)
        results = {"sum": every.sum(0), "min": every.min(0), "max": every.max(0), "average": every.mean(0)}
        for op, expected in results.items():
            clique.allreduce(data := own.copy(), op)
            assert (data == expected).all()
        clique.reduce(data := own.copy(), root=1)
        assert (data == (every.sum(0) if rank == 1 else own)).all()
        clique.broadcast(own, root=2, out=data)
        assert (data == every[2]).all()
        clique.allgather(own, out=(whole := np.zeros_like(every)))
        assert (whole == every).all()
        clique.gather(own[0], out=data)
        assert rank != 0 or (data == every[:, 0]).all()
        clique.scatter(own, root=1, out=block)
        assert (block == every[1, rank]).all()
        clique.reduce_scatter(own, out=block)
        assert (block == every.sum(0)[rank]).all()
        clique.all_to_all(data := own.copy())
        assert (data == every[:, rank]).all()
        clique.send_receive(own, (rank + 1) % size, data, (rank - 1) % size)
        assert (data == every[rank - 1]).all()
        if rank == 0:
            clique.send(own, 2)
        elif rank == 2:
            clique.receive(data, 0)
            assert (data == every[0]).all()
    """
    ranks(3, script, TIGHTKNIT_TRANSPORT=transport)


def test_torch_tensors_and_views_change_where_they_lie(ranks):
    script = """
    import torch
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int64):
        whole = torch.ones(6, dtype=dtype)
        clique.allreduce(whole[2:4])
        assert whole.tolist() == [1, 1, 2, 2, 1, 1]
    clique.broadcast(weight := torch.nn.Parameter(torch.tensor(float(rank))), root=1)
    assert weight.item() == 1
    clique.allreduce(torch.empty(0))
    with pytest.raises(ValueError, match="contiguous"):
        clique.allreduce(torch.ones(2, 2).t())
    clique.allreduce((loss := weight.exp()).detach())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    """
    ranks(2, script)


def test_objects_commands_and_batches(ranks):
    script = """
    context, commands = clique.context("setup"), clique.commands()
    assert context.barrier("ready") and not context.barrier("ready", ok=rank != 1)
    assert context.allgather("lists", [{"rank": rank}] * rank) == [[], [{"rank": 1}], [{"rank": 2}] * 2]
    assert context.gather("ranks", [rank], root=1) == ([[0], [1], [2]] if rank == 1 else None)
    assert context.broadcast("long", bytes([rank]) * 9_000_000, root=2, route="chain") == b"\\2" * 9_000_000
    if rank == 0:
        context.send_broadcast("note", None)
    else:
        assert context.broadcast("note", "ignored") is None
        with pytest.raises(TimeoutError):
            commands.receive(timeout=0.01)

    batch = context.batch_allreduce("sums", np.zeros((2, 2), "i8"), sources=4, targets=2)
    for source in batch.sources:
        for _ in range(10):
            source.send(np.full((2, 2), source.number))
        source.finish()
    results = {target: result.tolist() for target, result in batch.results().items()}
    assert results == ({rank: [[60, 60], [60, 60]]} if rank < 2 else {})
    for command in ("train", ("stop", 1)):
        assert commands.send(command) is None if rank == 0 else commands.receive() == command
    """
    ranks(3, script)


def test_bad_arguments_say_why_and_the_clique_goes_on(ranks):
    script = """
    data, frozen = np.ones(4), np.broadcast_to(np.ones(4), 4)
    for kind, cause, call in [
        (TypeError, "list is no array", lambda: clique.allreduce([1.0])),
        (TypeError, "complex", lambda: clique.allreduce(data.astype(complex))),
        (TypeError, "order", lambda: clique.allreduce(data.astype(data.dtype.newbyteorder()))),
        (TypeError, "no memory of its own", lambda: clique.allreduce(np.float32(1))),
        (ValueError, "contiguous", lambda: clique.allreduce(data[::2])),
        (ValueError, "read-only", lambda: clique.allreduce(frozen)),
        (ValueError, "overlap", lambda: clique.allreduce(data[:3], out=data[1:])),
        (ValueError, "one of sum, product", lambda: clique.allreduce(data, "mean")),
        (ValueError, "root", lambda: clique.broadcast(data, root=-1)),
        (ValueError, "needs 4", lambda: clique.allreduce(data, out=np.ones(5))),
        (TypeError, "single dict", lambda: clique.context().allgather("a", {"loss": 1})),
        (ValueError, "also needs `name`", lambda: tightknit.join(service="http://127.0.0.1:1")),
        (ValueError, "timeout", lambda: clique.set_timeout(float("nan"))),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    clique.allreduce(frozen, out=data)
    assert data.tolist() == [2] * 4
    clique.close()
    with pytest.raises(ValueError, match="closed"):
        clique.allreduce(data)
    """
    ranks(2, script)


def test_a_forked_child_neither_hides_its_ranks_death_nor_speaks_for_it(ranks):
    script = """
    if rank == 1:
        if (child := os.fork()) == 0:
            with pytest.raises(tightknit.CliqueError, match="fork"):
                clique.allreduce(np.ones(1))
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
    clique.allreduce(np.ones(1))
    if rank == 1:
        if os.fork() == 0:
            time.sleep(600)
        os._exit(0)
    with pytest.raises(tightknit.CliqueError, match="rank 1 exited") as raised:
        clique.allreduce(np.ones(1))
    assert raised.value.culprit == 1
    """
    ranks(2, script)


def test_ctrl_c_ends_a_wait_and_the_ranks_can_join_again(ranks):
    script = """
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            clique.allreduce(np.ones(1))
    else:
        with pytest.raises(tightknit.CliqueError, match="rank 0 failed"):
            clique.commands().receive()
    clique.rejoin()
    clique.allreduce(data := np.ones(1))
    assert (clique.generation, data[0]) == (2, 2)
    """
    ranks(2, script)
