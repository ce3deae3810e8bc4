/** The device plugin API v1beta1 (pkg/apis/deviceplugin in kubernetes/kubelet). limpet aligns nothing by topology. */
import { bool, int32, message, repeated, string, stringMap } from "../../cri/codec.ts";

const strings = repeated(string);

export const Options = message({ preStartRequired: [1, bool], hasPreferredAllocation: [2, bool] });
export const RegisterRequest = message({ version: [1, string], endpoint: [2, string], resourceName: [3, string] });
export const DeviceList = message({ devices: [1, repeated(message({ id: [1, string], health: [2, string] }))] });
export const DeviceIds = message({ ids: [1, strings] });
/** The request of Allocate, and the reply of GetPreferredAllocation. */
export const IdsByContainer = message({ containers: [1, repeated(DeviceIds)] });
export const PreferenceRequest = message({
  containers: [1, repeated(message({ available: [1, strings], required: [2, strings], count: [3, int32] }))],
});

const paths = { containerPath: [1, string], hostPath: [2, string] } as const;
const Grant = message({
  envs: [1, stringMap],
  mounts: [2, repeated(message({ ...paths, readOnly: [3, bool] }))],
  devices: [3, repeated(message({ ...paths, permissions: [3, string] }))],
  annotations: [4, stringMap],
  cdiDevices: [5, repeated(message({ name: [1, string] }))],
});
export const AllocateReply = message({ containers: [1, repeated(Grant)] });

/** The API by which a plugin waits to be found (pkg/apis/pluginregistration). */
export const PluginInfo = message({
  type: [1, string],
  name: [2, string],
  endpoint: [3, string],
  versions: [4, strings],
});
export const RegistrationStatus = message({ isRegistered: [1, bool], error: [2, string] });
