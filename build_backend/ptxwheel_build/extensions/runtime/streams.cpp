// Streams, events and graphs. Their handles are the driver's own.
#include "runtime.hpp"

using namespace ptxwheel;

// The header's versions of these need a driver that is newer than 12.0.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                              const CUgraphNode**, size_t*);

FORWARD(cudaStreamCreate, (cudaStream_t * stream), cuStreamCreate(stream, 0))
FORWARD(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned flags), cuStreamCreate(stream, flags))
FORWARD(cudaStreamCreateWithPriority, (cudaStream_t * stream, unsigned flags, int priority),
        cuStreamCreateWithPriority(stream, flags, priority))
FORWARD(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
FORWARD(cudaStreamGetFlags, (cudaStream_t stream, unsigned* flags), cuStreamGetFlags(stream, flags))
FORWARD(cudaStreamGetPriority, (cudaStream_t stream, int* priority), cuStreamGetPriority(stream, priority))
FORWARD(cudaStreamGetId, (cudaStream_t stream, unsigned long long* id), cuStreamGetId(stream, id))
FORWARD(cudaStreamSetAttribute, (cudaStream_t stream, cudaStreamAttrID id, const cudaStreamAttrValue* value),
        cuStreamSetAttribute(stream, CUstreamAttrID(id), (const CUstreamAttrValue*)value))
FORWARD(cudaStreamGetAttribute, (cudaStream_t stream, cudaStreamAttrID id, cudaStreamAttrValue* value),
        cuStreamGetAttribute(stream, CUstreamAttrID(id), (CUstreamAttrValue*)value))
FORWARD(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery(stream))
FORWARD(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
        cuStreamWaitEvent(stream, event, flags))
FORWARD(cudaStreamAddCallback,
        (cudaStream_t stream, cudaStreamCallback_t callback, void* data, unsigned flags),
        cuStreamAddCallback(stream, (CUstreamCallback)callback, data, flags))
FORWARD(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void* data),
        cuLaunchHostFunc(stream, function, data))

FORWARD(cudaEventCreate, (cudaEvent_t * event), cuEventCreate(event, 0))
FORWARD(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned flags), cuEventCreate(event, flags))
FORWARD(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
FORWARD(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
FORWARD(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags),
        flags ? cuEventRecordWithFlags(event, stream, flags) : cuEventRecord(event, stream))
FORWARD(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
FORWARD(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))
FORWARD(cudaEventElapsedTime, (float* milliseconds, cudaEvent_t start, cudaEvent_t end),
        cuEventElapsedTime(milliseconds, start, end))

FORWARD(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode),
        cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)))
FORWARD(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph), cuStreamEndCapture(stream, graph))
FORWARD(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status),
        cuStreamIsCapturing(stream, (CUstreamCaptureStatus*)status))
FORWARD(cudaStreamGetCaptureInfo,
        (cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
         const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges, size_t* count),
        edges ? cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus*)status, (cuuint64_t*)id, graph, nodes,
                                       (const CUgraphEdgeData**)edges, count)
              : cuStreamGetCaptureInfo_v2(stream, (CUstreamCaptureStatus*)status, (cuuint64_t*)id, graph,
                                          nodes, count))
FORWARD(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode * mode),
        cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode))
FORWARD(cudaGraphCreate, (cudaGraph_t * graph, unsigned flags), cuGraphCreate(graph, flags))
FORWARD(cudaGraphAddEmptyNode,
        (cudaGraphNode_t * node, cudaGraph_t graph, const cudaGraphNode_t* after, size_t count),
        cuGraphAddEmptyNode(node, graph, after, count))
FORWARD(cudaGraphAddHostNode,
        (cudaGraphNode_t * node, cudaGraph_t graph, const cudaGraphNode_t* after, size_t count,
         const cudaHostNodeParams* call),
        cuGraphAddHostNode(node, graph, after, count, (const CUDA_HOST_NODE_PARAMS*)call))
FORWARD(cudaGraphInstantiate, (cudaGraphExec_t * executable, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
FORWARD(cudaGraphInstantiateWithFlags,
        (cudaGraphExec_t * executable, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
FORWARD(cudaGraphExecUpdate,
        (cudaGraphExec_t executable, cudaGraph_t graph, cudaGraphExecUpdateResultInfo* result),
        cuGraphExecUpdate(executable, graph, (CUgraphExecUpdateResultInfo*)result))
FORWARD(cudaGraphClone, (cudaGraph_t * clone, cudaGraph_t graph), cuGraphClone(clone, graph))
FORWARD(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count),
        cuGraphGetNodes(graph, nodes, count))
FORWARD(cudaGraphUpload, (cudaGraphExec_t executable, cudaStream_t stream), cuGraphUpload(executable, stream))
FORWARD(cudaGraphLaunch, (cudaGraphExec_t executable, cudaStream_t stream), cuGraphLaunch(executable, stream))
FORWARD(cudaGraphExecDestroy, (cudaGraphExec_t executable), cuGraphExecDestroy(executable))
FORWARD(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
