// Runs Perfetto's own trace processor, as built for its web UI, without a browser.
// Usage: node trace_processor.js FOLDER TRACE SQL. FOLDER holds engine_bundle.js; SQL gives one text, which is printed.
const fs = require("fs");
const vm = require("vm");

const [folder, trace, sql] = process.argv.slice(2);
const worker = vm.createContext({
  console, performance, crypto, setTimeout, TextDecoder, URL, Uint8Array,
  WorkerGlobalScope: class {},
  location: { href: "file:///" },
  XMLHttpRequest: class {
    open(_, name) { this.response = fs.readFileSync(`${folder}/${name}`); }
    send() {}
  },
});
vm.runInContext(`self = globalThis; ${fs.readFileSync(`${folder}/engine_bundle.js`, "utf8")}`, worker);

// The messages of trace_processor.proto.
const varint = (n) => (n < 128 ? [n] : [(n & 127) | 128, ...varint(n >>> 7)]);
const field = (number, bytes) => Buffer.concat([Buffer.from([...varint(8 * number + 2), ...varint(bytes.length)]), bytes]);
const request = (method, ...fields) => field(1, Buffer.concat([Buffer.from([16, method]), ...fields]));
const [APPEND, FINALIZE, QUERY] = [1, 2, 3];

const replies = [];
const port = { postMessage: (bytes) => replies.push(bytes) };
worker.onmessage({ data: port });
setTimeout(() => {
  const query = field(103, field(1, Buffer.from(`select 'ANS' || 'WER' || (${sql})`)));
  const requests = [request(APPEND, field(101, fs.readFileSync(trace))), request(FINALIZE), request(QUERY, query)];
  port.onmessage({ data: Buffer.concat(requests) });
  const text = Buffer.concat(replies).toString();
  console.log((text.match(/ANSWER([^\0]*)/) ?? [, text])[1]);
});
