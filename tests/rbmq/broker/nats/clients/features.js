// Uses each feature through the Node client. test_clients.py says what it is given and has to print.
const assert = require("node:assert/strict");
const { AckPolicy, connect, createInbox, Empty, ErrorCode, headers, nanos } = require("nats");

const { NATS_URL, NATS_TOKEN, NATS_CA, NATS_OTHER } = process.env;
const timeout = 30_000;
const dial = (options) =>
  connect({ servers: NATS_URL, token: NATS_TOKEN, tls: NATS_CA && { caFile: NATS_CA }, ...options });

async function texts(subscription) {
  const got = [];
  for await (const message of subscription) got.push(message.string());
  return got;
}

async function status(connection, type) {
  for await (const each of connection.status()) if (each.type === type) return each;
}

const features = {
  async headers(nc) {
    const subscription = nc.subscribe("t.*", { max: 1 });
    const sent = headers();
    sent.append("Tag", "a");
    sent.append("Tag", "b");
    nc.publish("t.x", "hi", { headers: sent });
    for await (const got of subscription) {
      assert.deepEqual([got.subject, got.string(), got.headers.values("Tag")], ["t.x", "hi", ["a", "b"]]);
    }
    assert.equal(subscription.getProcessed(), 1);
  },

  async groups(nc) {
    const members = [1, 2].map(() => nc.subscribe("t.g", { queue: "g" }));
    const shares = members.map(texts);
    for (let number = 0; number < 100; number++) nc.publish("t.g", `${number}`);
    await nc.flush();
    await Promise.all(members.map((member) => member.drain()));
    const all = (await Promise.all(shares)).flat();
    assert.deepEqual([all.length, new Set(all).size], [100, 100]);
  },

  async requests(nc) {
    nc.subscribe("t.echo", { callback: (_, request) => request.respond(request.data) });
    assert.equal((await nc.request("t.echo", "one", { timeout })).string(), "one");
    assert.equal((await nc.request("t.python", "two", { timeout })).string(), "TWO");
    const reply = createInbox();
    assert.equal((await nc.request("t.echo", "3", { timeout, noMux: true, reply })).string(), "3");
    await assert.rejects(nc.request("t.nobody", Empty, { timeout }), { code: ErrorCode.NoResponders });
  },

  async counts(nc) {
    const subscription = nc.subscribe("t.count", { max: 2 });
    for (const text of "abc") nc.publish("t.count", text);
    assert.deepEqual(await texts(subscription), ["a", "b"]);
  },

  async echo(nc) {
    const deaf = await dial({ noEcho: true, verbose: true });
    const subscription = deaf.subscribe("t.deaf", { max: 1 });
    deaf.publish("t.deaf", "own");
    await deaf.flush();
    nc.publish("t.deaf", "other");
    assert.deepEqual(await texts(subscription), ["other"]);
    await deaf.drain();
  },

  async sizes(nc) {
    const most = nc.info.max_payload;
    assert.equal((await nc.request("t.echo", new Uint8Array(most), { timeout })).data.length, most);
    assert.throws(() => nc.publish("t.x", new Uint8Array(most + 1)), { code: ErrorCode.MaxPayloadExceeded });
  },

  async access(nc) {
    await assert.rejects(dial({ token: "wrong" }), { code: ErrorCode.AuthorizationViolation });
    await assert.rejects(texts(nc.subscribe("forbidden")), { code: ErrorCode.PermissionsViolation });
    await assert.rejects(nc.request("forbidden", Empty, { timeout }), { code: ErrorCode.PermissionsViolation });
  },

  async jetstream(nc) {
    const manager = await nc.jetstreamManager({ timeout });
    const js = nc.jetstream({ timeout });
    await manager.streams.add({ name: "S", subjects: ["t.jobs.*"] });
    assert.equal(await manager.streams.find("t.jobs.x"), "S");
    const acks = [];
    for (const id of "abca") acks.push(await js.publish("t.jobs.x", id, { msgID: id }));
    assert.deepEqual(acks.map((ack) => [ack.seq, ack.duplicate]), [[1, false], [2, false], [3, false], [1, true]]);
    await assert.rejects(manager.streams.purge("S"), /not supported/);

    const config = { durable_name: "C", ack_policy: AckPolicy.Explicit, ack_wait: nanos(60_000) };
    await manager.consumers.add("S", config);
    const consumer = await js.consumers.get("S", "C");
    const jobs = [];
    for await (const job of await consumer.fetch({ max_messages: 3 })) jobs.push(job);
    jobs[0].working();
    jobs[0].ack();
    jobs[1].term();
    jobs[2].nak();
    for await (const job of await consumer.consume()) {
      assert.deepEqual([job.string(), job.info.redeliveryCount], ["c", 2]);
      assert(await job.ackAck());
      break;
    }
    const { num_pending, num_ack_pending } = await consumer.info();
    assert.deepEqual([num_pending, num_ack_pending], [0, 0]);
    assert(await consumer.delete());
    assert(await manager.streams.delete("S"));
  },

  async stop(nc) {
    const [notice, back] = [status(nc, "ldm"), status(nc, "reconnect")];
    await nc.flush();
    console.log("ready");
    await notice;
    if (NATS_OTHER) {
      await back;
      assert.equal(nc.getServer(), NATS_OTHER);
      assert.equal((await nc.request("t.echo", "moved", { timeout })).string(), "moved");
    }
  },
};

(async () => {
  const nc = await dial({ reconnectTimeWait: 50 });
  for (const [name, use] of Object.entries(features)) {
    await use(nc);
    console.log(name);
  }
  await nc.close();
})();
