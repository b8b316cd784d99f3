// usage: node on_node.mjs URL PROVIDER STEPS
// Runs the page's train.mjs on Dawn, which takes an adapter with fp16 that Chromium would refuse.
import { create, globals } from "webgpu";

Object.assign(globalThis, globals);
Object.defineProperty(globalThis, "navigator", { value: { gpu: create([]) } });

// Dawn's binding takes no view of shared memory, which the library's WebAssembly heap is.
const write = GPUQueue.prototype.writeBuffer;
GPUQueue.prototype.writeBuffer = function (buffer, offset, data, ...rest) {
  return write.call(this, buffer, offset, data.slice(), ...rest);
};

const { openStep, readTensors } = await import("./train.mjs");
const [site, provider, steps] = process.argv.slice(2);
const ort = await import("onnxruntime-web/webgpu");
ort.env.wasm.numThreads = 1;
const wasm = `${site}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify.wasm`;
ort.env.wasm.wasmBinary = await (await fetch(wasm)).arrayBuffer();

const step = await openStep(`${site}/step`, provider);
const { tensors: batch } = await readTensors(`${site}/batch.safetensors`);
for (let count = 0; count < steps; count++) console.log(JSON.stringify(await step(batch)));
process.exit(); // Dawn would keep the process alive
