/* Which call was captured for each node of a graph. A replay runs no operator, so it takes those of the capture. */
#include "collector.h"

#define MAX_NODES (1 << 20) /* a program may capture anew in every step */
enum { NODE_CREATED = 13, NODE_CLONED = 20 };
enum { AT_GRAPH_DATA = 16, AT_NODE = 16, AT_ORIGINAL_NODE = 24 }; /* in CUpti_ResourceData, and CUpti_GraphData */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table nodes;
_Atomic bool following_graphs;

void follow_graphs(void) {
    if (!cupti.GetGraphNodeId) return;
    following_graphs = true;
    enable_callback(RESOURCE, NODE_CREATED);
    enable_callback(RESOURCE, NODE_CLONED);
}

static uint64_t id_of(void *node) {
    uint64_t id = 0;
    return node && !cupti.GetGraphNodeId(node, &id) ? id : 0;
}

uint32_t captured_call(uint64_t node) {
    if (!node) return 0;
    pthread_mutex_lock(&lock);
    uint32_t correlation = value_in(&nodes, mix(1, node));
    pthread_mutex_unlock(&lock);
    return correlation;
}

/* Instantiating a graph clones its nodes, and a replay's records name the clones. */
void on_graph_node(uint32_t event, const void *resource, uint32_t running_call) {
    if (!following_graphs || (event != NODE_CREATED && event != NODE_CLONED)) return;
    const void *graph = FIELD(const void *, resource, AT_GRAPH_DATA);
    uint32_t call = event == NODE_CLONED ? captured_call(id_of(FIELD(void *, graph, AT_ORIGINAL_NODE))) : running_call;
    uint64_t node = call ? id_of(FIELD(void *, graph, AT_NODE)) : 0;
    if (!node) return;
    pthread_mutex_lock(&lock);
    *slot(&nodes, mix(1, node)) = call;
    following_graphs = nodes.used < MAX_NODES;
    pthread_mutex_unlock(&lock);
}
