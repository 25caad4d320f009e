import asyncio
from concurrent.futures import ThreadPoolExecutor

from clozekit.server.batcher import Batcher, RequestOptions


def test_cancelled_request_releases_its_queue_capacity():
    async def cancel_first_request():
        batcher = Batcher(lambda rows, options: [{"row": row} for row in rows], max_queue_rows=2, on_batch=int)
        first, second = (asyncio.create_task(batcher.submit_rows([row], 1, RequestOptions())) for row in "ab")
        await asyncio.sleep(0)
        first.cancel()
        return await second, batcher.pending_row_count

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(asyncio.run, cancel_first_request()).result() == ([{"row": "b"}], 0)


def test_each_request_of_a_batch_keeps_its_top_k():
    async def submit_requests():
        batcher = Batcher(lambda rows, options: [{row: options.top_k} for row in rows], max_queue_rows=4, on_batch=int)
        requests = [("a", RequestOptions(2)), ("b", RequestOptions()), ("cd", RequestOptions(2))]
        return await asyncio.gather(*(batcher.submit_rows(list(rows), 1, options) for rows, options in requests))

    with ThreadPoolExecutor(1) as pool:
        predictions = pool.submit(asyncio.run, submit_requests()).result()
    assert predictions == [[{"a": 2}], [{"b": None}], [{"c": 2}, {"d": 2}]]
