// Serves a corridor. The agent starts at 0, and has 8 steps to reach the goal at 1 + seed % 10.
//
//   node server.js 5555
//   rlmesh run random 127.0.0.1:5555 --seeds 0..9
import grpc from "@grpc/grpc-js";
import { EDITION, EnvService, GENERATION, pack, unpack } from "./wire.js";

const MAX_STEPS = 8;
// The position and the goal.
const observationSpace = { shape: [2], dtype: "DATA_TYPE_FLOAT32", box: { unbounded: true } };
// Left, stay or right.
const actionSpace = { dtype: "DATA_TYPE_INT64", discrete: { n: 3, start: -1 } };
const envContract = {
  spec: { id: "Corridor-v0", observationSpace, actionSpace },
  numEnvs: 1,
  autoresetMode: "AUTORESET_MODE_DISABLED",
};

const refuse = (code, message) => ({
  error: { code: `ENV_ERROR_CODE_${code}`, message, isRecoverable: true },
});

// Each client has a corridor of its own. A method answers the request of the same name.
class Session {
  #position;
  #goal;
  #episode;

  #observe() {
    return { leaves: [pack(observationSpace, [this.#position, this.#goal])] };
  }

  configure() {
    return { configure: {} };
  }

  reset({ seeds: [seed], episodeIds: [episodeId] }) {
    this.#position = 0;
    this.#goal = 1 + Number(BigInt(seed ?? Math.floor(Math.random() * 10)) % 10n);
    this.#episode = { episodeId, seed, stepCount: 0, cumulativeReward: 0 };
    return { reset: { observation: this.#observe() } };
  }

  step({ action }) {
    const episode = this.#episode;
    if (!episode) return refuse("NOT_READY", "reset before stepping");
    const leaf = action?.leaves[0];
    const [move] = leaf?.length === 8 ? unpack(actionSpace, leaf) : [];
    if (![-1, 0, 1].includes(move)) return refuse("INVALID_ACTION", "send one int64: -1, 0 or 1");

    this.#position += move;
    episode.stepCount += 1;
    const terminated = this.#position === this.#goal;
    const truncated = !terminated && episode.stepCount === MAX_STEPS;
    const reward = terminated ? 10 : -1;
    episode.cumulativeReward += reward;
    const infos = { entries: { is_success: { bool: terminated } } };
    const ended = terminated || truncated;
    if (ended) this.#episode = undefined;
    return {
      step: {
        observation: this.#observe(),
        rewards: [reward],
        terminatedMask: Buffer.from([terminated]),
        truncatedMask: Buffer.from([truncated]),
        infos,
        // Some clients go by the masks, and others by this record.
        completedEpisodes: ended ? [{ ...episode, terminated, truncated, finalInfo: infos }] : [],
      },
    };
  }

  render() {
    return { render: {} };
  }

  close() {
    const open = this.#episode ? [{ ...this.#episode, truncated: true }] : [];
    return { close: { finalEpisodes: open } };
  }
}

const server = new grpc.Server();
server.addService(EnvService.service, {
  handshake({ request }, reply) {
    const compatible = request.base?.protocolGeneration === GENERATION;
    const base = { compatible, supportedWorkflowEditions: [EDITION] };
    if (compatible) reply(null, { base, envContract });
    else reply(null, { base: { ...base, errorMessage: `this server speaks ${GENERATION}` } });
  },

  join(stream) {
    stream.sendMetadata(new grpc.Metadata()); // some clients send nothing until they have headers
    const session = new Session();
    stream.on("data", ({ kind, requestId, ...arms }) => {
      const response = kind ? session[kind](arms[kind]) : refuse("UNSUPPORTED", "unknown request");
      stream.write({ ...response, requestId });
      if (kind === "close") stream.end();
    });
    stream.on("end", () => stream.end());
  },

  shutdown(_, reply) {
    reply(null, { base: { accepted: false, message: "remote shutdown is not allowed here" } });
  },
});

const address = `127.0.0.1:${process.argv[2] ?? 5555}`;
server.bindAsync(address, grpc.ServerCredentials.createInsecure(), (error, port) => {
  if (error) throw error;
  console.log(`Serving Corridor-v0 on 127.0.0.1:${port}`);
});
