"""Times a function from rows to answers, by the wall clock and by the CPU time of the process."""

import time
from statistics import median

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_WARMUP_ROW_COUNT, _LATENCY_ROW_COUNT = 4, 15


def measure_throughput(predict_rows, rows):
    """Return the answers, and the seconds per row by each clock."""
    predict_rows(rows[:_WARMUP_ROW_COUNT])
    start_times = {name: read_clock() for name, read_clock in CLOCKS.items()}
    answers = predict_rows(rows)
    seconds = {name: (read_clock() - start_times[name]) / len(rows) for name, read_clock in CLOCKS.items()}
    return seconds | {"answers": answers}


def measure_latency(predict_rows, rows):
    """Return the median seconds of a call with one row, by each clock."""
    durations = {name: [] for name in CLOCKS}
    for row in rows[:_LATENCY_ROW_COUNT]:
        start_times = {name: read_clock() for name, read_clock in CLOCKS.items()}
        predict_rows([row])
        for name, read_clock in CLOCKS.items():
            durations[name].append(read_clock() - start_times[name])
    return {name: median(values) for name, values in durations.items()}
