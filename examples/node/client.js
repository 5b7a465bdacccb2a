// Balances a served CartPole, and prints a line of JSON for each episode.
//
//   rlmesh serve CartPole-v1 --port 5555
//   node client.js 127.0.0.1:5555 0 1 2
import { randomUUID } from "node:crypto";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { EDITION, EnvService, GENERATION, pack, unpack } from "./wire.js";

const [address = "127.0.0.1:5555", ...seeds] = process.argv.slice(2);
const policy = ([, , angle]) => (angle > 0 ? 1 : 0);

const metadata = new grpc.Metadata();
if (process.env.RLMESH_TOKEN) metadata.set("authorization", process.env.RLMESH_TOKEN);
const client = new EnvService(address.replace("tcp://", ""), grpc.credentials.createInsecure(), {
  "grpc.max_receive_message_length": 2 ** 30,
});

const hello = { protocolGeneration: GENERATION, supportedWorkflowEditions: [EDITION] };
const handshake = promisify(client.handshake.bind(client));
const { base, envContract } = await handshake({ base: hello }, metadata);
if (!base.compatible) throw new Error(base.errorMessage);
const { observationSpace, actionSpace } = envContract.spec;

const stream = client.join(metadata);
const responses = stream[Symbol.asyncIterator]();
let requests = 0;

// One request is in flight at a time, so the next response is its answer.
async function ask(kind, body) {
  stream.write({ [kind]: body, requestId: String(++requests) });
  const { value: response, done } = await responses.next();
  if (done) throw new Error("the server ended the session");
  if (response.error) throw new Error(`${response.error.code}: ${response.error.message}`);
  return response[kind];
}

async function play(seed) {
  const episodeIds = [randomUUID()];
  let reply = await ask("reset", { seeds: [seed], episodeIds });
  const observe = () => unpack(observationSpace, reply.observation.leaves[0]);
  let [steps, reward, terminated, truncated] = [0, 0, false, false];
  while (!terminated && !truncated) {
    const action = { leaves: [pack(actionSpace, [policy(observe())])] };
    reply = await ask("step", { action, episodeIds });
    steps += 1;
    reward += reply.rewards[0];
    terminated = reply.terminatedMask[0] !== 0;
    truncated = reply.truncatedMask[0] !== 0;
  }
  return { steps, reward, terminated, truncated, observation: observe() };
}

await ask("configure", { selectedWorkflowEdition: EDITION });
for (const seed of seeds.length ? seeds : ["0"]) console.log(JSON.stringify(await play(seed)));
await ask("close", {});
stream.end();
client.close();
