//! The loader, the instance and the validation layer.

use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use ash::{ext, khr, vk};
use parking_lot::Mutex;

use crate::Result;
use crate::error::{ensure, error};

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// macOS searches no package manager's folders, and MoltenVK also works with no loader in front of it.
fn other_loaders() -> Vec<PathBuf> {
    if !cfg!(target_os = "macos") {
        return Vec::new();
    }
    let sdk = std::env::var_os("VULKAN_SDK").map(|sdk| PathBuf::from(sdk).join("lib"));
    let beside = std::env::current_exe().ok().map(|program| program.with_file_name(""));
    let packages = ["/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib"].map(PathBuf::from);
    let folders: Vec<PathBuf> = sdk.into_iter().chain(beside).chain(packages).collect();
    let names = ["libvulkan.1.dylib", "libMoltenVK.dylib"];
    names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name))).collect()
}

const HOW_TO_INSTALL: &str = if cfg!(target_os = "macos") {
    "; `brew install molten-vk` adds one"
} else if cfg!(windows) {
    "; it comes with the driver from the GPU's maker"
} else {
    ""
};

/// Opened once and never closed: drivers leave threads and exit handlers behind.
static LOADER: LazyLock<Result<ash::Entry, String>> = LazyLock::new(|| {
    // SAFETY: this runs the initialisers of the system's Vulkan loader, as every Vulkan program does.
    let usual = unsafe { ash::Entry::load() };
    // SAFETY: as above.
    let other =
        |error| other_loaders().iter().find_map(|name| unsafe { ash::Entry::load_from(name) }.ok()).ok_or(error);
    usual.or_else(other).map_err(|error| error.to_string())
});

/// Held around the calls that change or walk the loader's lists, which some of its versions do without a lock.
pub static LOADER_LISTS: Mutex<()> = Mutex::new(());

pub type Messages = Mutex<Vec<String>>;

pub struct Instance {
    pub entry: &'static ash::Entry,
    pub raw: ash::Instance,
    /// What the validation layer has said.
    pub messages: Arc<Messages>,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
}

impl Instance {
    pub fn new(validate: bool) -> Result<Self> {
        let entry = LOADER
            .as_ref()
            .map_err(|cause| error!(NoDevice, "no Vulkan loader is installed ({cause}){HOW_TO_INSTALL}"))?;
        let failed = |result: vk::Result| {
            error!(NoDevice, "no Vulkan 1.2 driver could be started ({result:?}){}", container_hint())
        };
        let _lists = LOADER_LISTS.lock();
        // SAFETY: a query with no arguments.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.map_err(failed)?;

        let (mut layers, mut extensions) = (Vec::new(), Vec::new());
        let application = vk::ApplicationInfo::default().application_name(c"redraft").api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        if offers(&offered, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let synchronisation = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut features = vk::ValidationFeaturesEXT::default().enabled_validation_features(&synchronisation);
        // Newer layers look at what shaders read and write only if asked.
        let mut setting = vk::LayerSettingEXT::default()
            .layer_name(VALIDATION_LAYER)
            .setting_name(c"syncval_shader_accesses_heuristic")
            .ty(vk::LayerSettingTypeEXT::BOOL32)
            .values(bytemuck::bytes_of(&vk::TRUE));
        setting.value_count = 1;
        let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(std::slice::from_ref(&setting));
        if validate {
            // SAFETY: a query with no arguments.
            let installed = unsafe { entry.enumerate_instance_layer_properties() }.map_err(failed)?;
            let found = installed.iter().any(|layer| layer.layer_name_as_c_str() == Ok(VALIDATION_LAYER));
            ensure!(found, NoDevice, "validation was asked for, but the layer {VALIDATION_LAYER:?} is not installed");
            layers.push(VALIDATION_LAYER.as_ptr());
            extensions.extend([ext::debug_utils::NAME.as_ptr(), ext::validation_features::NAME.as_ptr()]);
            info = info.push_next(&mut features);
            // SAFETY: the layer is installed.
            let own =
                unsafe { entry.enumerate_instance_extension_properties(Some(VALIDATION_LAYER)) }.map_err(failed)?;
            if offers(&own, ext::layer_settings::NAME) {
                // The layer reads this without the extension, whose name older loaders refuse.
                info = info.push_next(&mut settings);
            }
        }
        let info = info.enabled_layer_names(&layers).enabled_extension_names(&extensions);
        // SAFETY: all that `info` points to outlives the call, and the loader is never closed.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(failed)?;
        drop(_lists);

        let mut instance = Self { entry, raw, messages: Arc::default(), messenger: None };
        if validate {
            use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Type};
            let utils = ext::debug_utils::Instance::new(entry, &instance.raw);
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(Type::VALIDATION | Type::PERFORMANCE)
                .pfn_user_callback(Some(keep_message))
                .user_data(Arc::as_ptr(&instance.messages).cast_mut().cast());
            // SAFETY: the extension is enabled, and `drop` destroys the messenger before `messages` goes.
            let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) }.map_err(failed)?;
            instance.messenger = Some((utils, messenger));
        }
        Ok(instance)
    }

    pub fn validates(&self) -> bool {
        self.messenger.is_some()
    }

    /// Fails if the validation layer has said anything since the last call.
    pub fn check_messages(&self) -> Result<()> {
        let messages = std::mem::take(&mut *self.messages.lock());
        ensure!(messages.is_empty(), Internal, "Vulkan validation (1 of {}): {}", messages.len(), messages[0]);
        Ok(())
    }
}

/// What to add when no driver is found, if this looks like the usual cause.
pub fn container_hint() -> &'static str {
    match std::path::Path::new("/dev/nvidiactl").exists() {
        true => "; in a container, NVIDIA's driver has Vulkan only with NVIDIA_DRIVER_CAPABILITIES=all or =graphics",
        false => "",
    }
}

pub fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and `messages` is the pointer that the messenger was made with.
    let (text, messages) = unsafe { ((*data).message_as_c_str(), &*messages.cast::<Messages>()) };
    messages.lock().push(text.unwrap_or_default().to_string_lossy().into_owned());
    vk::FALSE
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _lists = LOADER_LISTS.lock();
        // SAFETY: every device of this instance is gone, since each `Context` owns its instance.
        unsafe {
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}
