"""The part that a test's index and its hub share."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        # For each of the next requests: a status, "cut", "slow", or None to be served.
        self.failures = []

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            yield self
            self.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        failure = self.server.failures.pop(0) if self.server.failures else None
        if failure == "slow":
            time.sleep(0.4)  # The connection then closes without an answer.
        elif failure == "cut":
            self.answer(200, b"{", {"Content-Length": 99})
        elif failure:
            self.answer(failure, b"{}")
        else:
            self.serve()

    do_HEAD = do_GET
    content_type = "application/json"

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Type": self.content_type, "Content-Length": len(body)}
        for name, value in {**usual, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
