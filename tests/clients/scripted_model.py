"""A stand-in for a language model, which speaks OpenAI's Responses API on loopback and follows a script.

A script is a generator. It yields a tool's name and arguments, is sent the answer's text, and returns its last word.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

EMPTY = {"string": "", "array": [], "object": {}}


def nothing(schema):
    """What a model in strict mode, which must give every argument, gives for one that it does not want."""
    kinds = [choice["type"] for choice in schema.get("anyOf", [schema])]
    return None if "null" in kinds else EMPTY[kinds[0]]


class ScriptedModel:
    def __init__(self, script):
        self.script = script
        self.tools = {}  # as the client last listed them
        self.refused_hosts = []

    def respond(self, request):
        self.tools = {tool["name"]: tool for tool in request["tools"]}
        answers = [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]
        answer = answers[-1] if answers else None
        try:
            name, arguments = self.script.send(answer[0]["text"] if isinstance(answer, list) else answer)
        except StopIteration as end:
            content = [{"type": "output_text", "text": end.value, "annotations": []}]
            item = {"type": "message", "role": "assistant", "content": content}
        else:
            if self.tools[name].get("strict"):
                listed = self.tools[name]["parameters"]["properties"]
                arguments = {key: nothing(listed[key]) for key in listed.keys() - arguments.keys()} | arguments
            call_id = f"call_{len(answers)}"
            item = {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        return {
            "id": f"resp_{len(answers)}",
            "object": "response",
            "created_at": 0,
            "model": request["model"],
            "status": "completed",
            "output": [item | {"id": f"item_{len(answers)}", "status": "completed"}],
        }

    @contextmanager
    def listening(self):
        """Gives the base URL. As the client's HTTPS proxy, it lets nothing through."""
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                model.refused_hosts.append(self.path)
                self.send_error(403)

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                try:
                    status, body = 200, model.respond(request)
                except Exception as error:  # the client prints it, and does not retry a 400
                    status, body = 400, {"error": {"message": repr(error)}}
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1"
            finally:
                server.shutdown()
