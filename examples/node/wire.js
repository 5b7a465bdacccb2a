// The env service, loaded from proto/, and the byte layout of the values used here.
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

export const GENERATION = "rlmesh-wire-v1";
export const EDITION = "2026.06";

const definition = loader.loadSync("rlmesh/env/v1/env.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String, // a seed may not fit a Number
  enums: String,
  defaults: true,
  oneofs: true,
});
export const { EnvService } = grpc.loadPackageDefinition(definition).rlmesh.env.v1;

// A leaf is bare little-endian numbers. Only the space says which type they have.
const ARRAYS = {
  DATA_TYPE_UINT8: Uint8Array,
  DATA_TYPE_INT32: Int32Array,
  DATA_TYPE_INT64: BigInt64Array,
  DATA_TYPE_FLOAT32: Float32Array,
  DATA_TYPE_FLOAT64: Float64Array,
};

export function pack(space, numbers) {
  const Type = ARRAYS[space.dtype];
  return Buffer.from(Type.from(numbers, Type === BigInt64Array ? BigInt : Number).buffer);
}

export function unpack(space, leaf) {
  const aligned = Uint8Array.from(leaf).buffer;
  return Array.from(new ARRAYS[space.dtype](aligned), Number);
}
