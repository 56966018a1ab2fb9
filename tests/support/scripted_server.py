"""A model server whose chat replies are written by the test."""

import json
import time

from support.model_server import HttpError, ModelServer

ENDLESS_STREAM, DISCONNECT = object(), object()


class ScriptedServer(ModelServer):
    """Each reply is an HttpError, a JSON document, or a list of texts, deltas, ENDLESS_STREAM and DISCONNECT."""

    def __init__(self, *replies, finish="stop", **options):
        super().__init__(**options)
        self.replies, self.finish, self.disconnect_count = list(replies), finish, 0

    def list_chats(self):
        return [body for path, body in self.requests if path == "/v1/chat/completions"]

    def get_last_history(self):
        return [message["content"] for message in self.list_chats()[-1]["messages"]]

    def _route_request(self, path, body, defect, number):
        if path == "/v1/models":
            return super()._route_request(path, body, defect, number)
        if isinstance(reply := self.replies.pop(0), HttpError):
            raise reply
        return reply if isinstance(reply, dict) else self._stream_steps(reply)

    def _stream_steps(self, steps):
        def format_event(delta, finish=None):
            chunk = {"choices": [{"delta": delta, "finish_reason": finish}]}
            return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"

        try:
            for step in steps:
                if step is DISCONNECT:
                    return
                while step is ENDLESS_STREAM:
                    yield format_event({"content": " more"})
                    time.sleep(0.02)
                yield format_event({"content": step} if isinstance(step, str) else step)
                time.sleep(0.01)
        except GeneratorExit:
            self.disconnect_count += 1
            raise
        yield format_event({}, self.finish) + "data: [DONE]\n\n"
