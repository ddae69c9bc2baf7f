"""An application for gunicorn. With --preload, shmd is in use before the worker is patched."""

import numpy as np

import shmd

client = shmd.Client(timeout=20)
table = client.load("table", lambda: np.arange(4))
jobs, meeting = client.queue("jobs"), client.barrier("meeting", parties=2)
PAGES = {
    "/get": jobs.get,
    "/put": lambda: jobs.put(int(table.sum())),
    "/attach": lambda: client.attach_array("late").tolist(),
    "/acquire": lambda: client.acquire_array("late", 1, keep=20).tolist(),
    "/meet": meeting.wait,
}


def application(environ, start_response):
    client.counter("requests").add()
    body = str(PAGES[environ["PATH_INFO"]]()).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
