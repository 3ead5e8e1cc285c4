/* Uses each feature through the C client. test_clients.py says what it is given and has to print.
 */
#include <assert.h>
#include <nats/nats.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define WAIT 30000
#define OK(call) expect(call, NATS_OK, __LINE__)
#define FAILS(call, status) expect(call, status, __LINE__)

static natsConnection *nc;
static sem_t faults, notices, returns, closings;

static void expect(natsStatus got, natsStatus wanted, int line)
{
    if (got == wanted)
        return;
    fprintf(stderr, "line %d: %s: %s\n", line, natsStatus_GetText(got), nats_GetLastError(NULL));
    abort();
}

static void post(natsConnection *, void *semaphore)
{
    sem_post(semaphore);
}

static natsOptions *options(void)
{
    natsOptions *made;
    OK(natsOptions_Create(&made));
    OK(natsOptions_SetURL(made, getenv("NATS_URL")));
    OK(natsOptions_SetToken(made, getenv("NATS_TOKEN")));
    OK(natsOptions_SetTimeout(made, WAIT));
    if (*getenv("NATS_CA")) {
        OK(natsOptions_SetSecure(made, true));
        OK(natsOptions_LoadCATrustedCertificates(made, getenv("NATS_CA")));
        OK(natsOptions_SetExpectedHostname(made, "localhost"));
    }
    return made;
}

static bool has(natsMsg *message, const char *text)
{
    return strcmp(natsMsg_GetData(message), text) == 0;
}

static natsMsg *next(natsSubscription *subscription)
{
    natsMsg *message;
    OK(natsSubscription_NextMsg(&message, subscription, WAIT));
    return message;
}

static natsMsg *ask(const char *subject, const char *text)
{
    natsMsg *reply;
    OK(natsConnection_RequestString(&reply, nc, subject, text, WAIT));
    return reply;
}

static void headers(void)
{
    natsSubscription *subscription;
    natsMsg *sent;
    const char **values;
    int count;
    OK(natsConnection_SubscribeSync(&subscription, nc, "t.*"));
    OK(natsMsg_Create(&sent, "t.x", NULL, "hi", 2));
    OK(natsMsgHeader_Add(sent, "Tag", "a"));
    OK(natsMsgHeader_Add(sent, "Tag", "b"));
    OK(natsConnection_PublishMsg(nc, sent));
    natsMsg *got = next(subscription);
    OK(natsMsgHeader_Values(got, "Tag", &values, &count));
    assert(has(got, "hi") && count == 2 && *values[0] == 'a' && *values[1] == 'b');
    OK(natsSubscription_Unsubscribe(subscription));
}

static void tally(natsConnection *, natsSubscription *, natsMsg *message, void *times)
{
    ((atomic_int *)times)[(int)*natsMsg_GetData(message)]++;
}

static void groups(void)
{
    static atomic_int times[100];
    natsConnection *members;
    natsSubscription *subscription;
    natsOptions *chosen = options();
    OK(natsOptions_SetClosedCB(chosen, post, &closings));
    OK(natsConnection_Connect(&members, chosen));
    for (int i = 0; i < 2; i++)
        OK(natsConnection_QueueSubscribe(&subscription, members, "t.g", "g", tally, times));
    OK(natsConnection_Flush(members));
    for (char number = 0; number < 100; number++)
        OK(natsConnection_Publish(nc, "t.g", &number, 1));
    OK(natsConnection_Flush(nc));
    OK(natsConnection_Drain(members));
    sem_wait(&closings);
    for (int i = 0; i < 100; i++)
        assert(times[i] == 1);
}

static void respond(natsConnection *connection, natsSubscription *, natsMsg *request, void *)
{
    OK(natsConnection_PublishString(connection, natsMsg_GetReply(request),
                                    natsMsg_GetData(request)));
}

static void requests(void)
{
    natsSubscription *subscription;
    natsMsg *reply;
    OK(natsConnection_Subscribe(&subscription, nc, "t.echo", respond, NULL));
    assert(has(ask("t.echo", "one"), "one") && has(ask("t.python", "two"), "TWO"));
    FAILS(natsConnection_RequestString(&reply, nc, "t.nobody", "", WAIT), NATS_NO_RESPONDERS);
}

static void counts(void)
{
    natsSubscription *subscription;
    natsMsg *reply;
    OK(natsConnection_SubscribeSync(&subscription, nc, "t.count"));
    OK(natsSubscription_AutoUnsubscribe(subscription, 2));
    for (const char *text = "abc"; *text; text++)
        OK(natsConnection_Publish(nc, "t.count", text, 1));
    FAILS(natsConnection_RequestString(&reply, nc, "t.count", "", WAIT), NATS_NO_RESPONDERS);
    assert(has(next(subscription), "a") && has(next(subscription), "b"));
}

static void echo(void)
{
    natsConnection *deaf;
    natsSubscription *subscription;
    natsOptions *chosen = options();
    OK(natsOptions_SetNoEcho(chosen, true));
    OK(natsOptions_SetVerbose(chosen, true));
    OK(natsConnection_Connect(&deaf, chosen));
    OK(natsConnection_SubscribeSync(&subscription, deaf, "t.deaf"));
    OK(natsConnection_PublishString(deaf, "t.deaf", "own"));
    OK(natsConnection_Flush(deaf));
    OK(natsConnection_PublishString(nc, "t.deaf", "other"));
    assert(has(next(subscription), "other"));
    natsConnection_Close(deaf);
}

static void sizes(void)
{
    int most = (int)natsConnection_GetMaxPayload(nc);
    char *text = memset(calloc(1, (size_t)most + 1), 'x', (size_t)most);
    assert(has(ask("t.echo", text), text));
    FAILS(natsConnection_Publish(nc, "t.x", text, most + 1), NATS_MAX_PAYLOAD);
}

static void note_fault(natsConnection *, natsSubscription *, natsStatus status, void *)
{
    FAILS(status, NATS_NOT_PERMITTED);
    sem_post(&faults);
}

static void permissions(void)
{
    natsConnection *stranger;
    natsOptions *chosen = options();
    OK(natsOptions_SetToken(chosen, "wrong"));
    FAILS(natsConnection_Connect(&stranger, chosen), NATS_CONNECTION_AUTH_FAILED);
    OK(natsConnection_PublishString(nc, "forbidden", ""));
    sem_wait(&faults);
}

static void fill_stream(jsCtx *js)
{
    jsStreamConfig stream;
    OK(jsStreamConfig_Init(&stream));
    stream.Name = "S";
    stream.Subjects = (const char *[]){"t.jobs.*"};
    stream.SubjectsLen = 1;
    OK(js_AddStream(NULL, js, &stream, NULL, NULL));
    for (unsigned i = 0; i < 4; i++) {
        jsPubAck *ack;
        jsPubOptions terms;
        OK(jsPubOptions_Init(&terms));
        terms.MsgId = (char[]){"abca"[i], 0};
        OK(js_Publish(&ack, js, "t.jobs.x", terms.MsgId, 1, &terms, NULL));
        assert(ack->Sequence == i % 3 + 1 && ack->Duplicate == (i == 3));
    }
}

static void jetstream(void)
{
    jsCtx *js;
    natsSubscription *consumer;
    natsMsgList jobs, again;
    jsMsgMetaData *about;
    OK(natsConnection_JetStream(&js, nc, NULL));
    fill_stream(js);
    FAILS(js_PurgeStream(js, "S", NULL, NULL), NATS_ERR);
    assert(strstr(nats_GetLastError(NULL), "not supported"));
    OK(js_PullSubscribe(&consumer, js, "t.jobs.*", "C", NULL, NULL, NULL));
    OK(natsSubscription_Fetch(&jobs, consumer, 3, WAIT, NULL));
    assert(jobs.Count == 3);
    OK(natsMsg_InProgress(jobs.Msgs[0], NULL));
    OK(natsMsg_Ack(jobs.Msgs[0], NULL));
    OK(natsMsg_Term(jobs.Msgs[1], NULL));
    OK(natsMsg_Nak(jobs.Msgs[2], NULL));
    OK(natsSubscription_Fetch(&again, consumer, 1, WAIT, NULL));
    OK(natsMsg_GetMetaData(&about, again.Msgs[0]));
    assert(has(again.Msgs[0], "c") && about->NumDelivered == 2);
    OK(natsMsg_AckSync(again.Msgs[0], NULL, NULL));
    FAILS(natsSubscription_Fetch(&again, consumer, 2, 100, NULL), NATS_TIMEOUT);
    OK(natsSubscription_Unsubscribe(consumer));
    OK(js_DeleteStream(js, "S", NULL, NULL));
}

static void stop(void)
{
    char url[256];
    puts("ready");
    sem_wait(&notices);
    if (!*getenv("NATS_OTHER"))
        return;
    sem_wait(&returns);
    OK(natsConnection_GetConnectedUrl(nc, url, sizeof url));
    assert(strstr(url, getenv("NATS_OTHER")) && has(ask("t.echo", "moved"), "moved"));
}

int main(void)
{
    static const struct {
        const char *name;
        void (*use)(void);
    } features[] = {{"headers", headers},    {"groups", groups},       {"requests", requests},
                    {"counts", counts},      {"echo", echo},           {"sizes", sizes},
                    {"access", permissions}, {"jetstream", jetstream}, {"stop", stop}};
    sem_t *semaphores[] = {&faults, &notices, &returns, &closings};
    for (size_t i = 0; i < sizeof semaphores / sizeof *semaphores; i++)
        sem_init(semaphores[i], 0, 0);
    setlinebuf(stdout);
    natsOptions *chosen = options();
    OK(natsOptions_SetErrorHandler(chosen, note_fault, NULL));
    OK(natsOptions_SetLameDuckModeCB(chosen, post, &notices));
    OK(natsOptions_SetReconnectedCB(chosen, post, &returns));
    OK(natsConnection_Connect(&nc, chosen));
    for (size_t i = 0; i < sizeof features / sizeof *features; i++) {
        features[i].use();
        puts(features[i].name);
    }
    _Exit(0);
}
